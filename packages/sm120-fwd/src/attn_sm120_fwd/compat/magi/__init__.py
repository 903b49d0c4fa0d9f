"""MagiAttention's forward on one device."""

from attn_core import _stand_in

__all__ = ["ffa_fa4_func", "flex_flash_attn_func", "install"]

from attn_sm120_fwd.compat.magi.functional import ffa_fa4_func, flex_flash_attn_func


def install() -> None:
    """Makes `import magi_attention` give these functions. If the library is installed, its others keep working."""
    _stand_in.install("magi_attention", __name__, ("functional", "functional.flex_flash_attn"))
