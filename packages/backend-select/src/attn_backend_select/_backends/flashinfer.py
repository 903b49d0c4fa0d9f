"""The distribution flashinfer-python. Its batched wrappers plan on the host, so the batch becomes more heads."""

import importlib.util
import math
import os
import shutil
from collections.abc import Iterator

import torch
from torch.nn.functional import pad

from attn_backend_select._backends._layout import Results, fits, in_pieces
from attn_core import AttentionArgs
from attn_core.plugin import Call, aligned, stand_ins

_prefill = stand_ins.original("flashinfer", "single_prefill_with_kv_cache")


def cannot_build(_call: Call) -> Iterator[str]:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    has_compiler = shutil.which("nvcc") or any(shutil.which(f"{home}/bin/nvcc") for home in homes if home)
    if not has_compiler and not importlib.util.find_spec("flashinfer_jit_cache"):
        yield "finds neither nvcc nor flashinfer-jit-cache"


def forward(args: AttentionArgs) -> Results:
    q, k, v, causal = args.q, args.k, args.v, args.causal
    blind = max(0, q.shape[1] - k.shape[1]) if causal else 0  # it takes no query that sees nothing
    options = {
        "causal": causal,
        "sm_scale": args.scale,
        "window_left": min(args.left, k.shape[1]),
        "logits_soft_cap": args.softcap,
    }

    def kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, _: None) -> Results:
        out, lse = _prefill(
            *(aligned(x.transpose(0, 1).flatten(1, 2), fits) for x in (q, k, v)), **options, return_lse=True
        )
        return out.unflatten(1, (len(q), -1)).transpose(0, 1), lse.T.unflatten(0, (len(q), -1))

    with torch.cuda.device_of(q):
        out, lse = in_pieces(kernel, q[:, blind:].detach(), k.detach(), v.detach())
    out = (pad(out, (0, 0, 0, 0, blind, 0)) if blind else out).contiguous()
    if lse is None or not args.with_lse:
        return out, None
    return out, pad(lse.mT * math.log(2), (0, 0, blind, 0), value=-torch.inf).contiguous()
