"""A forward for `attn_core.attention` that takes any mask, for SM120, SM121 and every other GPU with warp-level MMA."""

import lazy_loader

# __init__.pyi lists the names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
