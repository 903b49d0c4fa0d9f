"""MagiAttention's attention on one device."""

from attn_sm120_fwd._stand_ins import MAGI_ATTENTION
from attn_sm120_fwd.compat.magi.functional import ffa_fa4_func, flex_flash_attn_func

__all__ = ["ffa_fa4_func", "flex_flash_attn_func", "install"]


install = MAGI_ATTENTION.install
