"""Masks for `attention` that are smaller than their dense form, and constructors for common ones."""

from attn_core._masks.constructors import documents, hstu, multi_token_step, prefix_lm
from attn_core._masks.kinds import BICAUSAL, CAUSAL, FULL, INVCAUSAL, BlockLists, Intervals, Prepared, Slices, dense

__all__ = [
    "BICAUSAL", "CAUSAL", "FULL", "INVCAUSAL", "BlockLists", "Intervals", "Prepared", "Slices", "dense", "documents",
    "hstu", "multi_token_step", "prefix_lm",
]  # fmt: skip
