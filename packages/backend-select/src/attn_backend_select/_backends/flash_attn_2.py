"""The distribution flash-attn."""

from typing import Any

import torch

from attn_backend_select._backends import _flash_family, _layout
from attn_core import AttentionArgs
from attn_core.plugin.stand_ins import original

_dense = original("flash_attn.flash_attn_interface", "flash_attn_func")
_packed = original("flash_attn.flash_attn_interface", "flash_attn_varlen_func")


def forward(args: AttentionArgs) -> _layout.Results:
    def kernel(piece: _flash_family.Piece) -> _layout.Results:
        q, k, v, slopes, packing, window, causal, with_lse = piece
        options: dict[str, Any] = {"dropout_p": args.dropout, "softmax_scale": args.scale, "causal": causal}
        # Only those in use, since older releases lack some.
        if max(window) >= 0:
            options["window_size"] = window
        if args.softcap is not None:
            options["softcap"] = args.softcap
        if slopes is not None:
            options["alibi_slopes"] = slopes.contiguous()
        if torch.are_deterministic_algorithms_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            options["deterministic"] = True
        result = (_dense if packing is None else _packed)(
            q, k, v, *(packing or ()), **options, return_attn_probs=with_lse
        )
        return (result[0], result[1]) if with_lse else (result, None)

    return _flash_family.attend(kernel, args)
