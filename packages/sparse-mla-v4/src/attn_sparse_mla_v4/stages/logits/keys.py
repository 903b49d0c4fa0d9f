"""How the indexer's keys are given."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attn_core._ops import checks
from attn_core._ops.sparse_mla import layouts
from attn_sparse_mla_v4._codecs import CODECS


@dataclass(frozen=True)
class IndexKeys:
    """Quantised keys: one list that all queries share, or pages with a list of them for each request."""

    codes: Tensor
    """e4m3 [N, D], or [pages, P, D] with a block table."""
    scales: Tensor
    """fp32 [N] or [pages, P]."""
    block_table: Tensor | None = None
    """int32 [B, M]. Key j of request b is row j % P of page block_table[b, j // P]. One out of range holds zeros."""

    @staticmethod
    def from_cache(cache: Tensor, block_table: Tensor) -> "IndexKeys":
        """Views of an "index-fp8" cache."""
        layout = CODECS["index-fp8"].layout
        checks.check_tensor("cache", cache, layouts.BYTES, None)
        if cache.ndim != 4 or tuple(cache.shape[2:]) != (1, layout.row_bytes):
            raise ValueError(f"cache has shape {tuple(cache.shape)}; it takes [pages, P, 1, {layout.row_bytes}]")
        if not layouts.has_whole_pages(cache) or cache.stride(0) % 4:
            raise ValueError(f"cache has strides {cache.stride()}; it takes whole pages, a multiple of 4 bytes apart")
        codes, scales = layout.parts(cache.view(torch.uint8)[:, :, 0])
        return IndexKeys(codes.view(torch.float8_e4m3fn), scales.view(torch.float32)[..., 0], block_table)
