"""A forward for `attn_core.attention` that takes any mask, for SM120, SM121 and every other GPU with warp-level MMA."""

from attn_sm120_fwd.plan import prepare_mask

__all__ = ["prepare_mask"]
