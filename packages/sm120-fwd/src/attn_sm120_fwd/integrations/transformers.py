"""`attn_core.attention` as an attention implementation of transformers."""

from typing import Any

import torch
from torch import Tensor

from attn_core import attention
from attn_core._ops import checks

__all__ = ["register"]

_NAME = "attn_kernels"


def register() -> str:
    """Returns the name to pass as `attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(_NAME, _forward)
    # Without a mask function of the same name, padding would be lost.
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    return _NAME


def _only_hides(mask: Tensor) -> bool:
    is_readable = not torch.compiler.is_compiling() and not mask.requires_grad and checks.can_read(mask)
    return is_readable and bool(((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all())


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, dropout: float = 0.0,
    scaling: float | None = None, *, is_causal: bool | None = None, sliding_window: int | None = None,
    softcap: float | None = None, s_aux: Tensor | None = None, position_bias: Tensor | None = None, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    if others.get("head_mask") is not None:
        raise ValueError(f"head_mask is given; the implementation {_NAME!r} takes only None")
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    mask, bias = None if attention_mask is None else attention_mask[..., : k.shape[1]], position_bias
    causal = mask is None and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if causal and q.shape[1] > 1:  # a prefill into a static cache, whose later keys are still empty
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    if mask is not None and mask.is_floating_point():
        mask, bias = (mask == 0, bias) if _only_hides(mask) else (None, mask if bias is None else bias + mask)
    terms = None if bias is None else bias[..., : k.shape[1]].expand(len(q), q.shape[2], q.shape[1], k.shape[1])
    out = attention(
        q, k, v, causal=causal, window=(sliding_window - 1, 0) if causal and sliding_window else None, mask=mask,
        scale=scaling, softcap=softcap, sink=s_aux, dropout=dropout,
        score_mod=None if terms is None else lambda score, b, h, i, j: score + terms[b, h, i, j],
    )  # fmt: skip
    return out, None
