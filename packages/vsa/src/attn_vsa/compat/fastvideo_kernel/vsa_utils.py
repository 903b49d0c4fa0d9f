"""The index tensors with which FastVideo's callers tile and pad. Do not modify them: they are cached."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from attn_vsa._attention import checked_tile, checked_triple
from attn_vsa._ops.tiling import Tiling, Triple

__all__ = [
    "VSA_TILE_SIZE",
    "build_vsa_metadata",
    "construct_variable_block_sizes",
    "get_non_pad_index",
    "get_reverse_tile_partition_indices",
    "get_tile_partition_indices",
]

VSA_TILE_SIZE = (4, 4, 4)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)  # a cached tensor may later be saved for a backward
def _cached(grid: Triple, tile: Triple, device: torch.device) -> dict[str, Any]:
    tiling = Tiling.of(grid, tile, device)
    occupied, order = tiling.slots.sort()
    return {
        "tile_partition_indices": order,
        "reverse_tile_partition_indices": order.argsort(),
        "variable_block_sizes": tiling.block_lengths,
        "non_pad_index": occupied,
        "num_tiles": tiling.counts,
        "max_block_size": math.prod(tile),
    }


def _metadata(grid: Sequence[int], tile: Sequence[int], device: torch.device | str) -> dict[str, Any]:
    indexed = torch.empty(0, device=device).device  # "cuda" means another GPU from one call to the next
    return _cached(checked_triple("dit_seq_shape", grid, 0), checked_triple("tile_size", tile, 1), indexed)


def get_tile_partition_indices(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int], device: torch.device | str
) -> torch.Tensor:
    """The raster index of each token in unpadded tile order."""
    return _metadata(dit_seq_shape, tile_size, device)["tile_partition_indices"]


def get_reverse_tile_partition_indices(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int], device: torch.device | str
) -> torch.Tensor:
    return _metadata(dit_seq_shape, tile_size, device)["reverse_tile_partition_indices"]


def construct_variable_block_sizes(
    dit_seq_shape: Sequence[int],
    num_tiles: Sequence[int],
    device: torch.device | str,
    tile_size: Sequence[int] = VSA_TILE_SIZE,
) -> torch.Tensor:
    """The tokens in each tile, as int32."""
    metadata = _metadata(dit_seq_shape, tile_size, device)
    if checked_triple("num_tiles", num_tiles, 0) != metadata["num_tiles"]:
        raise ValueError(f"num_tiles is {tuple(num_tiles)}; this shape and tile size give {metadata['num_tiles']}")
    return metadata["variable_block_sizes"]


def get_non_pad_index(variable_block_sizes: torch.Tensor, max_block_size: int) -> torch.Tensor:
    """The slots of the padded sequence that hold a token, ascending."""
    within = torch.arange(max_block_size, device=variable_block_sizes.device)
    return (within < variable_block_sizes[:, None]).flatten().nonzero().flatten()


def build_vsa_metadata(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int] = VSA_TILE_SIZE, device: torch.device | str = "cuda"
) -> dict[str, Any]:
    """All of the above, with `num_tiles` and `max_block_size`."""
    return dict(_metadata(dit_seq_shape, checked_tile("tile_size", tile_size), device))
