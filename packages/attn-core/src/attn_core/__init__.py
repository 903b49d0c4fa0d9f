"""Attention ops that pick the best installed implementation for each call."""

from attn_core._dispatch import explain, use_backend
from attn_core._errors import BackendWarning, UnsupportedError
from attn_core._ops.attention import attention
from attn_core._ops.block_sparse import block_sparse_attention

__all__ = [
    "BackendWarning",
    "UnsupportedError",
    "attention",
    "block_sparse_attention",
    "explain",
    "use_backend",
]
