"""The distribution flash-attn."""

from typing import Any

import torch
from torch import Tensor

from attn_backend_select.backends._flash_family import Packing, Window, attend
from attn_backend_select.backends._layout import Results
from attn_core import Sequences
from attn_core._stand_in import original

_dense = original("flash_attn.flash_attn_interface", "flash_attn_func")
_packed = original("flash_attn.flash_attn_interface", "flash_attn_varlen_func")


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: None, causal: bool, left: int, right: int, scale: float, with_lse: bool,
    *, sequences: Sequences | None = None, sink: Tensor | None = None, softcap: float | None = None,
    alibi_slopes: Tensor | None = None, dropout: float = 0.0,
) -> Results:  # fmt: skip
    def kernel(
        q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, packing: Packing | None, causal: bool, window: Window,
        with_lse: bool,
    ) -> Results:  # fmt: skip
        options: dict[str, Any] = {"dropout_p": dropout, "softmax_scale": scale, "causal": causal}
        # Only those in use, since older releases lack some.
        if max(window) >= 0:
            options["window_size"] = window
        if softcap is not None:
            options["softcap"] = softcap
        if slopes is not None:
            options["alibi_slopes"] = slopes.contiguous()
        if torch.are_deterministic_algorithms_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            options["deterministic"] = True
        result = (_dense if packing is None else _packed)(
            q, k, v, *(packing or ()), **options, return_attn_probs=with_lse
        )
        return (result[0], result[1]) if with_lse else (result, None)

    return attend(kernel, q, k, v, causal, left, right, with_lse, sequences, sink, slopes=alibi_slopes)
