"""Attention ops that pick the best installed implementation for each call."""

from attn_core import masks
from attn_core._dispatch import explain, use_backend
from attn_core._errors import BackendWarning, UnsupportedError
from attn_core._ops.attention import attention
from attn_core._ops.block_sparse import block_sparse_attention
from attn_core._ops.sequences import Sequences
from attn_core._ops.sparse_mla.op import sparse_mla
from attn_core._ops.sparse_mla.options import Fp8Output, KVPool, QueryRope, Signals

__all__ = [
    "BackendWarning",
    "Fp8Output",
    "KVPool",
    "QueryRope",
    "Sequences",
    "Signals",
    "UnsupportedError",
    "attention",
    "block_sparse_attention",
    "explain",
    "masks",
    "sparse_mla",
    "use_backend",
]
