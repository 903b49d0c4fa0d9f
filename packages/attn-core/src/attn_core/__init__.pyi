from . import masks
from ._dispatch import explain, use_backend
from ._errors import BackendWarning, UnsupportedError
from ._ops.attention import attention
from ._ops.block_sparse import block_sparse_attention
from ._ops.sequences import Sequences
from ._ops.sparse_mla.op import sparse_mla
from ._ops.sparse_mla.options import Fp8Output, KVPool, QueryRope, Signals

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
