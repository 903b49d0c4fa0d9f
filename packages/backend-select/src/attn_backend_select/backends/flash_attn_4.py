"""The distribution flash-attn-4."""

import torch
from torch import Tensor

from attn_backend_select.backends._flash_family import Packing, Window, attend
from attn_backend_select.backends._layout import Results
from attn_core import Sequences
from attn_core._stand_in import original

_dense, _packed = original("flash_attn.cute", "flash_attn_func"), original("flash_attn.cute", "flash_attn_varlen_func")
_PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: None, causal: bool, left: int, right: int, scale: float, with_lse: bool,
    *, sequences: Sequences | None = None, softcap: float = 0.0, sink: Tensor | None = None,
) -> Results:  # fmt: skip
    def kernel(
        q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, packing: Packing | None, causal: bool, window: Window,
        with_lse: bool,
    ) -> Results:  # fmt: skip
        # To FlashAttention-4, a side of -1 is a bound like any other.
        sides = tuple(None if side < 0 else side for side in window)
        out, lse = (_dense if packing is None else _packed)(
            q, k, v, **dict(zip(_PACKING, packing or (), strict=False)), softmax_scale=scale, causal=causal,
            window_size=sides, softcap=softcap, deterministic=torch.are_deterministic_algorithms_enabled(),
            return_lse=with_lse,
        )  # fmt: skip
        return out, lse if with_lse else None

    is_pair, group = (q.shape[3], v.shape[3]) == (192, 128), q.shape[2] // k.shape[2]
    is_training = q.requires_grad or k.requires_grad or v.requires_grad
    if is_pair and group > 1 and is_training:  # its grouped backward takes no pair
        k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
    # Its backward rounds the head dim up to 16 in one kernel and to 32 in the next. Where those differ, it is wrong.
    multiple = 32 if is_training else 8
    return attend(
        kernel, q, k, v, causal, left, right, with_lse, sequences, sink, takes_pair=is_pair, multiple=multiple
    )
