"""The Video Sparse Attention part of `fastvideo_kernel` 0.3. See docs/integrations/fastvideo.md."""

from attn_vsa._stand_ins import FASTVIDEO_KERNEL
from attn_vsa.compat.fastvideo_kernel.block_sparse_attn import block_sparse_attn, block_sparse_attn_from_indices
from attn_vsa.compat.fastvideo_kernel.block_sparse_attn_varlen import block_sparse_attn_varlen
from attn_vsa.compat.fastvideo_kernel.ops import video_sparse_attn, video_sparse_attn_bshd
from attn_vsa.compat.fastvideo_kernel.vsa_utils import (
    VSA_TILE_SIZE,
    build_vsa_metadata,
    construct_variable_block_sizes,
    get_non_pad_index,
    get_reverse_tile_partition_indices,
    get_tile_partition_indices,
)

__all__ = [
    "VSA_TILE_SIZE",
    "block_sparse_attn",
    "block_sparse_attn_from_indices",
    "block_sparse_attn_varlen",
    "build_vsa_metadata",
    "construct_variable_block_sizes",
    "get_non_pad_index",
    "get_reverse_tile_partition_indices",
    "get_tile_partition_indices",
    "install",
    "video_sparse_attn",
    "video_sparse_attn_bshd",
]


install = FASTVIDEO_KERNEL.install
