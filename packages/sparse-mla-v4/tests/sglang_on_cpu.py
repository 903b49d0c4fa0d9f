"""Importing this makes the real SGLang take the CPU for a Hopper GPU. Only its GPU libraries and CUDA are mocked."""

# ruff: noqa: E402

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD="0")
os.environ.update(SGLANG_CACHE_DIR=tempfile.mkdtemp(), TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch._dynamo
import transformers.models.auto.processing_auto  # noqa: F401  # before torchvision seems to exist
from libraries import stub

from attn_core import sparse_mla  # noqa: F401
from engines import models

stub("sgl_kernel", "deep_gemm", "flash_mla", "flashinfer", "torchvision", "tilelang")
stub("sglang.srt.entrypoints.engine")  # the server, which its benchmark imports and does not need

CONTEXT = 1024


def _on_cpu(x):
    return "cpu" if isinstance(x, str | torch.device) and str(x).startswith("cuda") else x


class CudaIsTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        kwargs = {name: _on_cpu(x) for name, x in (kwargs or {}).items() if name != "pin_memory"}
        return function(*(args if function is torch.device else map(_on_cpu, args)), **kwargs)


CudaIsTheCpu().__enter__()
torch.version.cuda = "13.0"
GPU = SimpleNamespace(is_integrated=False, major=9, minor=0, name="NVIDIA H100", multi_processor_count=132, total_memory=80 * 2**30)
for name, value in {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_capability": (9, 0),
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

from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.benchmark import model_batch
from sglang.srt.distributed import bootstrap
from sglang.srt.model_loader import loader
from sglang.srt.server_args import PortArgs, ServerArgs

bootstrap._resolve_backend = lambda **_: "gloo"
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
        max_total_tokens=16 * CONTEXT,
        max_running_requests=8,
        disable_cuda_graph=True,
        moe_runner_backend="triton",
        **options,
    )
    return model_batch._load_rank_model(arguments, PortArgs.init_new(arguments), 0, 0, False)[0].torch_runner
