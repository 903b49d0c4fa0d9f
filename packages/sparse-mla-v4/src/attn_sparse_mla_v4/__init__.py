"""DeepSeek-V4 attention: kernels for `attn_core.sparse_mla`, each stage around it, and the whole layer."""

import lazy_loader

# __init__.pyi lists the names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
