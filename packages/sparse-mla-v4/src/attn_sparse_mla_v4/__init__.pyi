from ._cache import allocate_cache, read_cache, write_cache
from .layer.config import Rope, V4Config
from .layer.module import V4Attention
from .layer.snapshot import load_sequence, save_sequence
from .layer.state import V4State
from .stages.compressor.memory import Compressor
from .stages.compressor.ops import compress, save_state
from .stages.indices.combine import combine_indices
from .stages.indices.slots import entry_slots
from .stages.logits.keys import IndexKeys
from .stages.logits.op import index_logits
from .stages.products.frontend import frontend
from .stages.products.linear import fp8_linear
from .stages.products.root import root_fusion
from .stages.quantized import Quantized
from .stages.rows.gather import gather_index_keys, gather_rows
from .stages.rows.insert import insert_rows
from .stages.rows.quantize import quantize
from .stages.rows.queries import index_queries
from .stages.selection import select_entries, selection_workspace
from .stages.topk.op import learned_topk

__all__ = [
    "Compressor", "IndexKeys", "Quantized", "Rope", "V4Attention", "V4Config", "V4State", "allocate_cache",
    "combine_indices", "compress", "entry_slots", "fp8_linear", "frontend", "gather_index_keys", "gather_rows",
    "index_logits", "index_queries", "insert_rows", "learned_topk", "load_sequence", "quantize", "read_cache",
    "root_fusion", "save_sequence", "save_state", "select_entries", "selection_workspace", "write_cache",
]  # fmt: skip
