"""TransformerEngine's choice of an attention backend, with rules that follow from facts about the device."""

import sys

from attn_backend_select._stand_ins import PACKAGE, TRANSFORMER_ENGINE
from attn_backend_select.compat.transformer_engine._choice import FusedAttnBackend, get_attention_backend
from attn_backend_select.compat.transformer_engine._params import AttentionParams

__all__ = ["AttentionParams", "FusedAttnBackend", "get_attention_backend", "install"]


def install() -> None:
    """Corrects an installed TransformerEngine. If it is absent, its module `utils` gets the names of this one."""
    TRANSFORMER_ENGINE.install()
    # It remembers its last answers.
    layer = sys.modules.get(f"{PACKAGE}.dot_product_attention")
    getattr(layer, "_attention_backends", {})["backend_selection_requires_update"] = True
    getattr(layer, "_thd_policy_backend_cache", []).clear()
