"""`magi_attention.functional`."""

from attn_sm120_fwd.compat.magi.functional.flex_flash_attn import ffa_fa4_func, flex_flash_attn_func

__all__ = ["ffa_fa4_func", "flex_flash_attn_func"]
