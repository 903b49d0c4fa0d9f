"""The distribution flashinfer-python. Its batched wrappers plan on the host, so the batch becomes more heads."""

import importlib.util
import math
import os
import shutil
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_backend_select.backends._layout import aligned
from attn_core._custom_ops import on_own_device
from attn_core._declarations import Call
from attn_core._stand_in import original

_prefill = original("flashinfer", "single_prefill_with_kv_cache")


def cannot_build(_call: Call) -> Iterator[str]:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    has_compiler = shutil.which("nvcc") or any(shutil.which(f"{home}/bin/nvcc") for home in homes if home)
    if not has_compiler and not importlib.util.find_spec("flashinfer_jit_cache"):
        yield "finds neither nvcc nor flashinfer-jit-cache"


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: None, causal: bool, left: int, right: int, scale: float, with_lse: bool,
    *, softcap: float | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    batch, blind = len(q), max(0, q.shape[1] - k.shape[1]) if causal else 0  # it takes no query that sees nothing

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        options = {"causal": causal, "sm_scale": scale, "window_left": min(left, len(k)), "logits_soft_cap": softcap}
        return _prefill(q, k, v, **options, return_lse=True)

    out, lse = on_own_device(kernel, *(aligned(x.detach().transpose(0, 1).flatten(1, 2)) for x in (q[:, blind:], k, v)))
    out, lse = (x.unflatten(1, (batch, -1)).transpose(0, 1) for x in (out, lse))
    out = pad(out, (0, 0, 0, 0, blind, 0)) if blind else out
    return out.contiguous(), pad(
        lse * math.log(2), (0, 0, blind, 0), value=-torch.inf
    ).contiguous() if with_lse else None
