"""Kernels for `attn_core.sparse_mla`, and the quantised caches of DeepSeek-V4 and V3.2."""

from attn_sparse_mla_v4._cache import allocate_cache, read_cache, write_cache

__all__ = ["allocate_cache", "read_cache", "write_cache"]
