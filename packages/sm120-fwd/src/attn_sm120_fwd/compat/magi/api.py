"""The part of `magi_attention.api` that needs no context parallelism."""

import torch

from attn_sm120_fwd.compat.magi.functional.flex_flash_attn import AttnForwardMeta, flex_flash_attn_func

__all__ = ["AttnForwardMeta", "flex_flash_attn_func", "infer_varlen_mask_from_batch", "squash_batch_dim"]


def squash_batch_dim(x: torch.Tensor) -> torch.Tensor:
    return x.flatten(0, 1)


def infer_varlen_mask_from_batch(
    batch_size: int, seq_len: int, device: str = "cuda"
) -> tuple[torch.Tensor, torch.Tensor]:
    """The offsets of queries and of keys, for sequences of one length."""
    offsets = torch.arange(batch_size + 1, dtype=torch.int32, device=device) * seq_len
    return offsets, offsets
