"""Turns "the key blocks of each query block" into "the query blocks of each key block", on the device."""

import torch


def invert_lists(
    indices: torch.Tensor, counts: torch.Tensor | None, kv_heads: int, key_blocks: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `readers` and `starts`, both int32 with one row per batch and KV head.

    Key block n is listed by `readers[row, starts[row, n]:starts[row, n + 1]]`, in ascending order, so
    that sums over them are reproducible. A reader is (query head within the group) * Nq + query block.
    """
    batch, _, _, width = indices.shape
    listed = (indices >= 0) & (indices < key_blocks)
    if counts is not None:
        listed &= torch.arange(width, device=indices.device) < counts[..., None]
    blocks, entries = indices.where(listed, key_blocks).reshape(batch * kv_heads, -1).sort(stable=True)
    boundaries = torch.arange(key_blocks + 1, dtype=torch.int32, device=indices.device).repeat(len(blocks), 1)
    starts = torch.searchsorted(blocks.contiguous(), boundaries, out_int32=True)
    return entries.floor_divide_(width).int().contiguous(), starts
