"""TransformerEngine's choice of an attention backend, with rules that follow from facts about the device."""

from attn_backend_select.compat.transformer_engine._choice import FusedAttnBackend, get_attention_backend
from attn_backend_select.compat.transformer_engine._install import install
from attn_backend_select.compat.transformer_engine._params import AttentionParams

__all__ = ["AttentionParams", "FusedAttnBackend", "get_attention_backend", "install"]
