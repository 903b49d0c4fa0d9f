from ._cache import allocate_cache, read_cache, write_cache
from ._layer.config import Rope, V4Config
from ._layer.module import V4Attention
from ._layer.snapshot import load_sequence, save_sequence
from ._layer.state import V4State
from ._ops.cache.api import gather_index_keys, gather_rows, insert_rows
from ._ops.compress.api import compress, save_state
from ._ops.compress.args import Compressor
from ._ops.gemm.api import fp8_linear, frontend, root_fusion
from ._ops.index_logits.api import index_logits
from ._ops.index_logits.keys import IndexKeys
from ._ops.indexer_loss.api import indexer_loss
from ._ops.indices.api import combine_indices, entry_slots
from ._ops.quantize.api import index_queries, quantize
from ._ops.quantized import Quantized
from ._ops.select_entries import select_entries, selection_workspace
from ._ops.topk.api import learned_topk

__all__ = [
    "Compressor",
    "IndexKeys",
    "Quantized",
    "Rope",
    "V4Attention",
    "V4Config",
    "V4State",
    "allocate_cache",
    "combine_indices",
    "compress",
    "entry_slots",
    "fp8_linear",
    "frontend",
    "gather_index_keys",
    "gather_rows",
    "index_logits",
    "index_queries",
    "indexer_loss",
    "insert_rows",
    "learned_topk",
    "load_sequence",
    "quantize",
    "read_cache",
    "root_fusion",
    "save_sequence",
    "save_state",
    "select_entries",
    "selection_workspace",
    "write_cache",
]
