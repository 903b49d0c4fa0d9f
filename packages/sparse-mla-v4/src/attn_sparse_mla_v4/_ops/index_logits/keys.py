"""How the indexer's keys are given."""

from dataclasses import dataclass

import torch

from attn_core.plugin import caches, checks
from attn_sparse_mla_v4._codecs import CODECS

_FP8, _MXFP4 = CODECS["index-fp8"].layout, CODECS["index-mxfp4"].layout


def keys_of_request(codes: torch.Tensor, block_table: torch.Tensor | None) -> int:
    """For how many a request has room. `codes` is [pages, P, bytes]; without a table there is one page."""
    return codes.shape[1] * (1 if block_table is None else block_table.shape[1])


@dataclass(frozen=True)
class IndexKeys:
    """Quantised keys: one list that all queries share, or pages with a list of them for each request."""

    codes: torch.Tensor
    """e4m3 [N, D], or [pages, P, D] with a block table. For MXFP4, 64 bytes stand in the place of D."""
    scales: torch.Tensor
    """fp32 [N] or [pages, P]; for MXFP4, int32."""
    block_table: torch.Tensor | None = None
    """int32 [B, M]. Key j of request b is row j % P of page block_table[b, j // P]. One out of range holds zeros."""

    @staticmethod
    def from_cache(cache: torch.Tensor, block_table: torch.Tensor) -> "IndexKeys":
        """Views of an "index-fp8" or "index-mxfp4" cache."""
        checks.check_tensor("cache", cache, caches.BYTES, None)
        if cache.ndim != 4 or cache.shape[2] != 1 or cache.shape[3] not in (_FP8.row_bytes, _MXFP4.row_bytes):
            raise ValueError(
                f"cache has shape {tuple(cache.shape)}; it takes [pages, P, 1, {_FP8.row_bytes} or {_MXFP4.row_bytes}]"
            )
        if not caches.has_whole_pages(cache) or cache.stride(0) % 4:
            raise ValueError(f"cache has strides {cache.stride()}; it takes whole pages, a multiple of 4 bytes apart")
        is_fp4 = cache.shape[3] == _MXFP4.row_bytes
        codes, scales = (_MXFP4 if is_fp4 else _FP8).parts(cache.view(torch.uint8)[:, :, 0])
        if is_fp4:
            return IndexKeys(codes, scales.view(torch.int32)[..., 0], block_table)
        return IndexKeys(codes.view(torch.float8_e4m3fn), scales.view(torch.float32)[..., 0], block_table)
