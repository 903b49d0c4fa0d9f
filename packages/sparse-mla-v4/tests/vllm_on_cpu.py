"""Importing this makes the real vLLM take the CPU for a Hopper GPU. Only its compiled libraries and CUDA are mocked."""

# ruff: noqa: E402

import os
import tempfile
from pathlib import Path
from unittest import mock

os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", VLLM_CACHE_ROOT=tempfile.mkdtemp())

import torch
from libraries import stub

from engines import models

stub(
    *(f"vllm._{name}" for name in ("C_stable_libtorch", "moe_C_stable_libtorch", "flashmla_C", "flashmla_extension_C"))
)
stub("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C", "vllm.third_party.deep_gemm")

# The compiled ops do nothing, but for the one that the tests need.
torch.ops._C, torch.ops._C_cache_ops = mock.MagicMock(), mock.MagicMock()
register_fake = torch.library.register_fake
torch.library.register_fake = lambda op, *args, **kwargs: (
    id if str(op).startswith("_C") else register_fake(op, *args, **kwargs)
)
torch.ops._C_cache_ops.concat_mla_q = lambda nope, rope, out: out.copy_(torch.cat([nope, rope], 2))
for owner, name in [(torch.cuda, "Event"), (torch.cuda, "Stream"), (torch, "Event"), (torch, "Stream")]:
    setattr(
        owner, name, type(name, (mock.MagicMock,), {"__init__": lambda self, *_, **__: mock.MagicMock.__init__(self)})
    )
torch.cuda.current_stream = torch.cuda.set_stream = torch.accelerator.empty_cache = mock.MagicMock()
torch.cuda.is_current_stream_capturing = lambda: False
torch.accelerator.current_device_index = lambda: 0

import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.platforms.interface import Platform as Generic
from vllm.third_party import deep_gemm


class Platform(NonNvmlCudaPlatform):
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
    capability = DeviceCapability(9, 0)
    get_device_capability = classmethod(lambda cls, device_id=0: cls.capability)
    get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 80 * 2**30)
    device_count = classmethod(lambda cls: 2)
    use_custom_allreduce = classmethod(lambda cls: False)
    get_device_communicator_cls = Generic.get_device_communicator_cls
    num_compute_units = classmethod(lambda cls, device_id=0: 132)
    is_pin_memory_available = is_arch_support_pdl = classmethod(lambda cls: False)


vllm.platforms._current_platform = Platform()


def plan_logits(lengths, page_size, sms, **_):
    assert Platform.capability.major > 8, "DeepGEMM does not run there"
    return lengths.new_zeros(sms + 1, 2)


deep_gemm.get_paged_mqa_logits_metadata = plan_logits


from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.workspace import init_workspace_manager

CONTEXT = 1024
RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
registry._run_in_subprocess = lambda inspect: inspect()  # another process would lack the mocks


def build(model, changes, **options):
    """The engine's configuration, which stays current, and its model."""
    folder = Path(tempfile.mkdtemp())
    settings = models.config(model, heads=16 * RANKS, layers=3) | {"n_routed_experts": 8, "hidden_size": 256} | changes
    config = EngineArgs(
        model=models.write_config(folder, settings | {"max_position_embeddings": 2**14}),
        skip_tokenizer_init=True,
        max_model_len=CONTEXT,
        max_num_batched_tokens=CONTEXT,
        max_num_seqs=8,
        enforce_eager=True,
        tensor_parallel_size=RANKS,
        kernel_config={
            "enable_jit_warmup": False,
            "moe_backend": "triton" if Platform.capability.to_int() >= 89 else "auto",
        },
        **options,
    ).create_engine_config()
    build.current = set_current_vllm_config(config)
    build.current.__enter__()
    if not torch.distributed.is_initialized():
        init_distributed_environment(RANKS, RANK, f"file://{os.environ.get('STORE', folder / 'store')}", 0, "gloo")
        ensure_model_parallel_initialized(RANKS, 1)
        init_workspace_manager(torch.device("cpu"))
    with set_default_torch_dtype(torch.bfloat16):
        built = initialize_model(config)
    models.draw_weights(built, 1)
    Platform.update_block_size_for_backend(config)
    return config, built


class Step:
    """Requests of these lengths, of which so many tokens are new. A request of length 0 pads a CUDA graph."""

    def __init__(self, config, lengths, new):
        self.config, self.lengths, self.new, self.metadata, self.tables = config, lengths, new, {}, {}
        self.requests = torch.arange(len(new)).repeat_interleave(torch.tensor(new))
        self.positions = torch.cat([torch.arange(n - m, n).clamp(min=0) for n, m in zip(lengths, new, strict=True)])
        self.is_real = torch.tensor(lengths)[self.requests] > 0

    def slots(self, layer, request, rows):
        size = layer.kv_cache.shape[1]
        return self.tables[layer][request, rows // size].long() * size + rows % size

    def add(self, name):
        """Gives a layer a cache of NaN, pages in random order, and the metadata that its own builder makes."""
        layer = self.config.compilation_config.static_forward_context[name]
        spec = layer.get_kv_cache_config(self.config).spec
        pages, rows = len(self.new) * CONTEXT // spec.block_size, spec.block_size // spec.tokens_per_state
        size = spec.state_content_size_bytes
        stride = (rows + 16) * size  # other layers' pages lie between them
        stride += -stride % 16
        room = torch.full((pages + 1, stride), 255, dtype=torch.uint8)
        layer.kv_cache = room[:, : rows * size].unflatten(1, (rows, size)).view(spec.dtype)
        self.tables[layer] = table = (1 + torch.randperm(pages)).int().view(len(self.new), -1)

        starts, lengths = torch.tensor([0, *self.new]).cumsum(0).int(), torch.tensor(self.lengths).int()
        slots = (
            table[self.requests, self.positions // spec.block_size] * spec.block_size + self.positions % spec.block_size
        )
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(self.new),
            num_actual_tokens=sum(self.new),
            max_query_len=max(self.new),
            max_seq_len=max(self.lengths),
            block_table_tensor=table,
            slot_mapping=slots.where(self.is_real, -1),
            positions=self.positions,
        )
        builder = layer.get_attn_backend().get_builder_cls()
        width = {"block_table_width": table.shape[1]} if builder.requires_block_table_width else {}
        self.metadata[name] = builder(spec, [name], self.config, torch.device("cpu"), **width).build(0, common)
        return layer
