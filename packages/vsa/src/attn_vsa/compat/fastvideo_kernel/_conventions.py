"""Between FastVideo's conventions and ours: heads before tokens, loose integer types, and a base-2 lse."""

import math
import os

import torch
from torch import Tensor

from attn_core import block_sparse_attention
from attn_core.plugin import checks

_TRITON_SWITCHES = ("FASTVIDEO_VSA_TRITON", "FASTVIDEO_KERNEL_VSA_FORCE_TRITON")


def backend_for(q: Tensor) -> str | None:
    """FastVideo's other switches choose among its tuned kernels, which here is the default anyway."""
    return "vsa.triton" if q.is_cuda and any(os.environ.get(name) == "1" for name in _TRITON_SWITCHES) else None


def checked(name: str, x: Tensor, *ranks: int) -> Tensor:
    checks.check_type(name, x, Tensor)
    if x.ndim not in ranks:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it takes {' or '.join(map(str, ranks))} dimensions")
    return x


def tokens_first(name: str, x: Tensor, *, heads_first: bool) -> Tensor:
    x = x if checked(name, x, 4).stride(3) == 1 else x.contiguous()
    return x.transpose(1, 2) if heads_first else x


def native_qkv(q: Tensor, k: Tensor, v: Tensor, *, heads_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (tokens_first(name, x, heads_first=heads_first) for name, x in zip("qkv", (q, k, v), strict=True))
    q, k, v = checks.autocast_qkv(q, k, v)
    try:
        checks.check_qkv(q, k, v)
    except ValueError as error:
        raise ValueError(f"{error}{' (shapes are given as [B, S, H, D])' * heads_first}") from None
    return q, k, v


def integers(name: str, x: Tensor, rank: int, device: torch.device) -> Tensor:
    x = checked(name, x, rank)
    return x.to(device, x.dtype if x.dtype == torch.int64 else torch.int32)


def block_sizes(name: str, sizes: Tensor, x: Tensor, block_size: int) -> Tensor:
    """The valid tokens in each block of x, which is [B, S, H, D] and padded to whole blocks."""
    sizes = integers(name, sizes, 1, x.device)
    if sizes.shape[0] * block_size != x.shape[1]:
        raise ValueError(
            f"{name} has {sizes.shape[0]} entries for {x.shape[1]} tokens; the length must be a multiple of "
            f"{block_size}, with one entry for each block"
        )
    return sizes


def native_fine_stage(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    counts: Tensor,
    sizes: Tensor,
    block_size: int,
    *,
    heads_first: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """q, k, v, indices, counts and block lengths, as `block_sparse_attention` takes them."""
    q, k, v = native_qkv(q, k, v, heads_first=heads_first)
    indices, counts = integers("q2k_idx", indices, 4, q.device), integers("q2k_num", counts, 3, q.device)
    return q, k, v, indices, counts, block_sizes("variable_block_sizes", sizes, k, block_size)


def fine_stage(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    counts: Tensor,
    sizes: Tensor,
    block_size: int,
    *,
    heads_first: bool,
) -> tuple[Tensor, Tensor]:
    """A contiguous out in q's layout, and a base-2 lse of [B, H, Sq]."""
    q, k, v, indices, counts, sizes = native_fine_stage(
        q, k, v, indices, counts, sizes, block_size, heads_first=heads_first
    )
    out, lse = block_sparse_attention(
        q, k, v, indices, counts, block_size=block_size, block_lengths=sizes, return_lse=True, backend=backend_for(q)
    )
    return (out.transpose(1, 2) if heads_first else out).contiguous(), lse.mT.contiguous() * math.log2(math.e)


def lists_of(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's non-zero columns, ascending and filled up with -1, and their number. Both are int32."""
    listed = block_map.bool()
    counts = listed.sum(-1, dtype=torch.int32)
    columns = listed.to(torch.uint8).argsort(dim=-1, descending=True, stable=True).int()
    return columns.where(torch.arange(listed.shape[-1], device=listed.device) < counts[..., None], -1), counts


def fine_stage_from_map(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, sizes: Tensor, block_size: int, *, heads_first: bool
) -> tuple[Tensor, Tensor]:
    block_map = block_map if checked("block_map", block_map, 3, 4).ndim == 4 else block_map[None]
    if block_map.shape[3] != checked("variable_block_sizes", sizes, 1).shape[0]:
        raise ValueError(
            f"block_map has shape {tuple(block_map.shape)}; it takes a column for each of the {len(sizes)} key blocks"
        )
    return fine_stage(q, k, v, *lists_of(block_map), sizes, block_size, heads_first=heads_first)
