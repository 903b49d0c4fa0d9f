"""DeepSeek-V4 attention: kernels for `attn_core.sparse_mla`, each stage around it, and the whole layer."""

from attn_sparse_mla_v4._cache import allocate_cache, read_cache, write_cache
from attn_sparse_mla_v4.layer.config import Rope, V4Config
from attn_sparse_mla_v4.layer.module import V4Attention
from attn_sparse_mla_v4.layer.snapshot import load_sequence, save_sequence
from attn_sparse_mla_v4.layer.state import V4State
from attn_sparse_mla_v4.stages.compressor.memory import Compressor
from attn_sparse_mla_v4.stages.compressor.ops import compress, save_state
from attn_sparse_mla_v4.stages.indices.combine import combine_indices
from attn_sparse_mla_v4.stages.indices.slots import entry_slots
from attn_sparse_mla_v4.stages.logits.keys import IndexKeys
from attn_sparse_mla_v4.stages.logits.op import index_logits
from attn_sparse_mla_v4.stages.products.frontend import frontend
from attn_sparse_mla_v4.stages.products.linear import fp8_linear
from attn_sparse_mla_v4.stages.products.root import root_fusion
from attn_sparse_mla_v4.stages.quantized import Quantized
from attn_sparse_mla_v4.stages.rows.gather import gather_index_keys, gather_rows
from attn_sparse_mla_v4.stages.rows.insert import insert_rows
from attn_sparse_mla_v4.stages.rows.quantize import quantize
from attn_sparse_mla_v4.stages.rows.queries import index_queries
from attn_sparse_mla_v4.stages.selection import select_entries, selection_workspace
from attn_sparse_mla_v4.stages.topk.op import learned_topk

__all__ = [
    "Compressor", "IndexKeys", "Quantized", "Rope", "V4Attention", "V4Config", "V4State", "allocate_cache",
    "combine_indices", "compress", "entry_slots", "fp8_linear", "frontend", "gather_index_keys", "gather_rows",
    "index_logits", "index_queries", "insert_rows", "learned_topk", "load_sequence", "quantize", "read_cache",
    "root_fusion", "save_sequence", "save_state", "select_entries", "selection_workspace", "write_cache",
]  # fmt: skip
