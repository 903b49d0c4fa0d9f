"""Kernels for `attn_core.sparse_mla`, the quantised caches of DeepSeek-V4 and V3.2, and their indexer."""

from attn_sparse_mla_v4._cache import allocate_cache, read_cache, write_cache
from attn_sparse_mla_v4.stages.logits.keys import IndexKeys
from attn_sparse_mla_v4.stages.logits.op import index_logits
from attn_sparse_mla_v4.stages.selection import select_entries, selection_workspace
from attn_sparse_mla_v4.stages.topk.op import learned_topk

__all__ = [
    "IndexKeys",
    "allocate_cache",
    "index_logits",
    "learned_topk",
    "read_cache",
    "select_entries",
    "selection_workspace",
    "write_cache",
]
