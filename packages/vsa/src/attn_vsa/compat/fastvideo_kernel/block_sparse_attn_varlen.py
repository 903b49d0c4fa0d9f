"""The fine stage on packed, unpadded sequences. All are laid end to end in blocks, and served by one launch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_core import block_sparse_attention
from attn_core.plugin import checks
from attn_vsa.compat.fastvideo_kernel._conventions import backend_for, checked, integers

__all__ = ["block_sparse_attn_varlen"]


@dataclass(frozen=True)
class _Packing:
    lengths: Tensor
    """[blocks]: the tokens in each block."""
    tokens: Tensor
    """[blocks x block_size]: the packed token in each slot, or one past the last token for padding."""

    @staticmethod
    def of(boundaries: Tensor, sizes: Sequence[Tensor], block_size: int, total: int) -> "_Packing":
        """Blocks take their sequence's tokens in order, and are cut at its end."""
        boundaries = boundaries.clamp(0, total)
        starts, lengths = [], []
        for number, wanted in enumerate(each.clamp(0, block_size) for each in sizes):
            starts.append(boundaries[number] + wanted.cumsum(0) - wanted)
            lengths.append(wanted.minimum(boundaries[number + 1] - starts[-1]).clamp(min=0))
        within, all_lengths = torch.arange(block_size, device=boundaries.device), torch.cat(lengths)
        tokens = (torch.cat(starts)[:, None] + within).where(within < all_lengths[:, None], total)
        return _Packing(all_lengths, tokens.flatten())

    def padded(self, x: Tensor) -> Tensor:
        return pad(x, (0, 0, 0, 0, 0, 1)).index_select(0, self.tokens)[None]

    def packed(self, x: Tensor, total: int) -> Tensor:
        return x.new_zeros(total + 1, *x.shape[2:]).index_copy(0, self.tokens, x[0])[:total]


def _joined_lists(lists: Sequence[Tensor], k_sizes: Sequence[Tensor]) -> Tensor:
    """Indices local to a sequence become global. One that is out of range must not reach another sequence."""
    width, joined, first = max(each.shape[3] for each in lists), [], 0
    for local, sizes in zip(lists, k_sizes, strict=True):
        moved = (local + first).where((local >= 0) & (local < len(sizes)), -1)
        joined.append(pad(moved, (0, width - local.shape[3]), value=-1))
        first += len(sizes)
    return torch.cat(joined, dim=2)


def block_sparse_attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q2k_idx_list: Sequence[Tensor],
    q2k_num_list: Sequence[Tensor],
    variable_block_sizes_list: Sequence[Tensor],
    q_variable_block_sizes_list: Sequence[Tensor] | None = None,
    block_size: int = 64,
) -> Tensor:
    """q, k, v and the result are [tokens, H, D] in tile order. Each list has one tensor for each sequence."""
    q, k, v = (checked(name, x, 3) for name, x in zip("qkv", (q, k, v), strict=True))
    block_size = checks.checked_block_size(block_size)
    checks.check_shape("v", v, tuple(k.shape), "k's")
    q_bounds, k_bounds = (
        integers("cu_seqlens_q", cu_seqlens_q, 1, q.device),
        integers("cu_seqlens_kv", cu_seqlens_kv, 1, q.device),
    )
    if len(k_bounds) != len(q_bounds) or len(q_bounds) == 0:
        raise ValueError(
            f"cu_seqlens_q has {len(q_bounds)} entries and cu_seqlens_kv {len(k_bounds)}; each takes sequences + 1"
        )

    def per_sequence(name: str, tensors: Sequence[Tensor], rank: int) -> list[Tensor]:
        if len(tensors) != len(q_bounds) - 1:
            raise ValueError(
                f"{name} has {len(tensors)} entries; it takes one for each of {len(q_bounds) - 1} sequences"
            )
        return [integers(f"{name}[{number}]", x, rank, q.device) for number, x in enumerate(tensors)]

    lists, counts = per_sequence("q2k_idx_list", q2k_idx_list, 4), per_sequence("q2k_num_list", q2k_num_list, 3)
    k_sizes = per_sequence("variable_block_sizes_list", variable_block_sizes_list, 1)
    if q_variable_block_sizes_list is None:
        q_sizes = [each.new_full(each.shape[2:], block_size) for each in counts]
    else:
        q_sizes = per_sequence("q_variable_block_sizes_list", q_variable_block_sizes_list, 1)
    for number, (indices, count, sizes) in enumerate(zip(lists, counts, q_sizes, strict=True)):
        if not indices.shape[:3] == count.shape == (rows := (1, q.shape[1], len(sizes))):
            raise ValueError(
                f"q2k_idx_list[{number}] has shape {tuple(indices.shape)} and q2k_num_list[{number}] "
                f"{tuple(count.shape)}; both must start with [1, heads, query blocks] = {rows}"
            )
    if not lists:
        return torch.zeros_like(q)

    queries, keys = (
        _Packing.of(q_bounds, q_sizes, block_size, len(q)),
        _Packing.of(k_bounds, k_sizes, block_size, len(k)),
    )
    out = block_sparse_attention(
        queries.padded(q),
        keys.padded(k),
        keys.padded(v),
        _joined_lists(lists, k_sizes),
        torch.cat(counts, dim=2),
        block_size=block_size,
        block_lengths=keys.lengths,
        backend=backend_for(q),
    )
    return queries.packed(out, len(q))
