"""Importing this makes the real SGLang take the CPU for a Hopper GPU. Only its GPU libraries and CUDA are mocked."""

# ruff: noqa: E402

import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD="0")
os.environ.update(SGLANG_CACHE_DIR=tempfile.mkdtemp(), TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo")

import pytest
import torch
import torch._dynamo
import transformers.models.auto.processing_auto  # noqa: F401  # before torchvision seems to exist
from libraries import stub

from attn_sparse_mla_v4.integrations import _serving
from engines import models

stub(
    "sgl_kernel",
    "deep_gemm",
    "flash_mla",
    "flashinfer",
    "torchvision",
    "tilelang",
    "sglang.kernels.jit.utils.compile.loader",
)
stub("sglang.srt.entrypoints.engine")  # the server, which its benchmark imports and does not need

CONTEXT, CAPABILITY = 2560, tuple(map(int, os.environ.get("CAPABILITY", "9.0").split(".")))
_serving.default_device = lambda: torch.device("cpu")


def _on_cpu(x):
    return "cpu" if isinstance(x, str | torch.device) and str(x).startswith("cuda") else x


class CudaIsTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.device.__get__ and sys._getframe(1).f_code.co_name == "_get_topk_ragged":
            return torch.device("cpu", 0)  # it insists on an index
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        kwargs = {name: _on_cpu(x) for name, x in (kwargs or {}).items() if name != "pin_memory"}
        return function(*(args if function is torch.device else map(_on_cpu, args)), **kwargs)


CudaIsTheCpu().__enter__()
torch.version.cuda = "13.0"
GPU = SimpleNamespace(
    is_integrated=False,
    major=CAPABILITY[0],
    minor=CAPABILITY[1],
    name="NVIDIA H100",
    multi_processor_count=132,
    total_memory=80 * 2**30,
)
for name, value in {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_capability": CAPABILITY,
    "get_device_name": GPU.name,
    "get_device_properties": GPU,
    "mem_get_info": (GPU.total_memory,) * 2,
    "is_current_stream_capturing": False,
    "memory_allocated": 0,
    **dict.fromkeys(
        ("set_device", "synchronize", "empty_cache", "current_stream", "stream", "device"), mock.MagicMock()
    ),
}.items():
    setattr(torch.cuda, name, lambda *_, value=value, **__: value)
for name in ("Event", "Stream"):
    setattr(
        torch.cuda,
        name,
        type(name, (mock.MagicMock,), {"__init__": lambda self, *_, **__: mock.MagicMock.__init__(self)}),
    )

import deep_gemm
import flash_mla
from sglang.kernels.jit.utils.compile.loader import load_jit

# The GPU kernels do nothing, but for those that the tests need.
load_jit.return_value.concat_mla_absorb_q = lambda nope, rope, out: out.copy_(torch.cat([nope, rope], 2))
load_jit.return_value.clamp_position = lambda out, lengths: out.copy_((lengths - 1).clamp(min=0))
flash_mla.get_mla_decoding_metadata.side_effect = lambda *_, **__: (mock.MagicMock(), torch.zeros(CONTEXT).int())
if CAPABILITY < (9, 0):
    flash_mla.get_mla_decoding_metadata.side_effect = deep_gemm.get_paged_mqa_logits_metadata.side_effect = RuntimeError
deep_gemm.get_num_sms.return_value = GPU.multi_processor_count

from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.benchmark import model_batch
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.attention import deepseek_v4_backend
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_loader import loader
from sglang.srt.server_args import PortArgs, ServerArgs

bootstrap._resolve_backend = lambda **_: "gloo"
deepseek_v4_backend.create_paged_compressor_data = mock.MagicMock()  # a GPU kernel plans the compressors' work
model_batch.get_tokenizer = mock.MagicMock()
loader.initialize_dummy_weights = models.draw_weights


def build(model, changes, **options):
    """The engine's model runner, with its caches and attention backend."""
    settings = models.config(model, heads=16, layers=3) | {"n_routed_experts": 8, "hidden_size": 256} | changes
    arguments = ServerArgs(
        model_path=models.write_config(Path(tempfile.mkdtemp()), settings | {"max_position_embeddings": 2**14}),
        load_format="dummy",
        skip_tokenizer_init=True,
        context_length=CONTEXT,
        max_total_tokens=4 * CONTEXT,
        swa_full_tokens_ratio=0.9,
        max_running_requests=8,
        disable_cuda_graph=True,
        moe_runner_backend="triton",
        **options,
    )
    return model_batch._load_rank_model(arguments, PortArgs.init_new(arguments), 0, 0, False)[0].torch_runner


class _Done(Exception):
    pass


def in_a_step(runner, check, start, *arguments):
    """Calls `check(batch)` in the model's place, once the engine has prepared the step that `start` begins."""

    def forward(input_ids, positions, batch, **_):
        check(batch)
        raise _Done

    with mock.patch.object(runner.model, "forward", forward), pytest.raises(_Done):
        start(*arguments, runner)


def prefill_and_decode(runner, check, lengths, new):
    """Requests of these lengths, of which so many tokens are new. Then one more token of each."""
    runner.req_to_token_pool.clear()
    runner.token_to_kv_pool_allocator.clear()
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(len(lengths), 0, [[0] * n for n in lengths])
    with mock.patch.object(
        ScheduleBatch, "prepare_for_extend", autospec=True, side_effect=ScheduleBatch.prepare_for_extend
    ) as prepared:
        for request, length, count in zip(requests, lengths, new, strict=True):
            request.extend_end = length - count
        with mock.patch.object(runner, "forward", side_effect=_Done), pytest.raises(_Done):
            model_batch.extend(requests, runner)
        for request, length in zip(requests, lengths, strict=True):
            request.prefix_len, request.extend_end = request.extend_end, length
        in_a_step(runner, check, model_batch.extend, requests)
    in_a_step(runner, check, model_batch.decode, torch.zeros(len(lengths)), prepared.call_args.args[0])
