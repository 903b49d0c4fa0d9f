"""All that a plugin imports, besides the public names of `attn_core`. The manual's "Writing a plugin" shows its use."""

import lazy_loader

# __init__.pyi lists the names. Each is imported when it is first used, so `stand_ins` loads without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
