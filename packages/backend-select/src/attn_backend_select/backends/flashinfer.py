"""The distribution flashinfer-python. Its batched wrappers plan on the host, so the batch becomes more heads."""

import importlib.util
import math
import os
import shutil
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_backend_select.backends._layout import Results, aligned, in_pieces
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
    blind = max(0, q.shape[1] - k.shape[1]) if causal else 0  # it takes no query that sees nothing
    options = {"causal": causal, "sm_scale": scale, "window_left": min(left, k.shape[1]), "logits_soft_cap": softcap}

    def kernel(q: Tensor, k: Tensor, v: Tensor, _: None) -> Results:
        out, lse = _prefill(*(aligned(x.transpose(0, 1).flatten(1, 2)) for x in (q, k, v)), **options, return_lse=True)
        return out.unflatten(1, (len(q), -1)).transpose(0, 1), lse.T.unflatten(0, (len(q), -1))

    out, lse = in_pieces(partial(on_own_device, kernel), q[:, blind:].detach(), k.detach(), v.detach())
    out = (pad(out, (0, 0, 0, 0, blind, 0)) if blind else out).contiguous()
    if lse is None or not with_lse:
        return out, None
    return out, pad(lse.mT * math.log(2), (0, 0, blind, 0), value=-torch.inf).contiguous()
