"""Attention ops that pick the best installed implementation for each call."""

import importlib
import os

import lazy_loader

# __init__.pyi lists the names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if os.environ.get("ATTN_REPLACE"):
    importlib.import_module("attn_core.plugin.stand_ins").follow_switch()
