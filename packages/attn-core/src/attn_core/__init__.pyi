from . import masks
from ._dispatch.choice import explain, use_backend
from ._dispatch.errors import BackendWarning, UnsupportedError
from ._ops.attention.api import attention
from ._ops.attention.args import AttentionArgs
from ._ops.attention.sequences import Sequences
from ._ops.block_sparse.api import block_sparse_attention
from ._ops.block_sparse.args import BlockSparseArgs
from ._ops.sparse_mla.api import sparse_mla
from ._ops.sparse_mla.args import SparseMlaArgs
from ._ops.sparse_mla.backward_args import SparseMlaBackwardArgs
from ._ops.sparse_mla.options import Fp8Output, KVPool, QueryRope, Signals

__all__ = [
    "AttentionArgs",
    "BackendWarning",
    "BlockSparseArgs",
    "Fp8Output",
    "KVPool",
    "QueryRope",
    "Sequences",
    "Signals",
    "SparseMlaArgs",
    "SparseMlaBackwardArgs",
    "UnsupportedError",
    "attention",
    "block_sparse_attention",
    "explain",
    "masks",
    "sparse_mla",
    "use_backend",
]
