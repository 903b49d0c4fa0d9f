"""Masks for `attention` that are smaller than their dense form, and constructors for common ones."""

from attn_core._ops.attention.common_masks import documents, hstu, multi_token_step, prefix_lm
from attn_core._ops.attention.masks import (
    BICAUSAL,
    CAUSAL,
    FULL,
    INVCAUSAL,
    BlockLists,
    Intervals,
    Mask,
    Prepared,
    Slices,
    dense,
)

__all__ = [
    "BICAUSAL",
    "CAUSAL",
    "FULL",
    "INVCAUSAL",
    "BlockLists",
    "Intervals",
    "Mask",
    "Prepared",
    "Slices",
    "dense",
    "documents",
    "hstu",
    "multi_token_step",
    "prefix_lm",
]
