"""The distribution flash-attn-4."""

import torch

from attn_backend_select._backends import _flash_family, _layout
from attn_core import AttentionArgs
from attn_core.plugin.stand_ins import original

_dense, _packed = original("flash_attn.cute", "flash_attn_func"), original("flash_attn.cute", "flash_attn_varlen_func")
_PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


def forward(args: AttentionArgs) -> _layout.Results:
    def kernel(piece: _flash_family.Piece) -> _layout.Results:
        q, k, v, _, packing, window, causal, with_lse = piece
        # To FlashAttention-4, a side of -1 is a bound like any other.
        sides = tuple(None if side < 0 else side for side in window)
        out, lse = (_dense if packing is None else _packed)(
            q,
            k,
            v,
            **dict(zip(_PACKING, packing or (), strict=False)),
            softmax_scale=args.scale,
            causal=causal,
            window_size=sides,
            softcap=args.softcap or 0.0,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            return_lse=with_lse,
        )
        return out, lse if with_lse else None

    q, k, v = args.q, args.k, args.v
    is_pair, group = (q.shape[3], v.shape[3]) == (192, 128), q.shape[2] // k.shape[2]
    is_training = q.requires_grad or k.requires_grad or v.requires_grad
    if is_pair and group > 1 and is_training:  # its grouped backward takes no pair
        args = args._replace(k=k.repeat_interleave(group, dim=2), v=v.repeat_interleave(group, dim=2))
    # Its backward rounds the head dim up to 16 in one kernel and to 32 in the next. Where those differ, it is wrong.
    multiple = 32 if is_training else 8
    return _flash_family.attend(kernel, args, takes_pair=is_pair, multiple=multiple)
