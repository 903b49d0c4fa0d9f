"""The compressor's two steps in fp32."""

import torch

from attn_core.plugin import caches, checks, custom_op
from attn_sparse_mla_v4._ops.cache.args import InsertArgs
from attn_sparse_mla_v4._ops.cache.reference import write_rows
from attn_sparse_mla_v4._ops.compress.args import CompressArgs, SaveArgs
from attn_sparse_mla_v4._ops.indices.reference import pages_of

_ELEMENTS = 2**24  # pooled at once


def _state_rows(ape: torch.Tensor, values: torch.Tensor, gates: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return torch.cat([values.float(), gates.float() + ape[positions % len(ape)]], dim=1)


@custom_op("attn_sparse_mla_v4::reference_save_state", any_address=True)
def save_state(args: SaveArgs) -> None:
    caches.scatter(args.state, args.slots, _state_rows(args.ape, args.values, args.gates, args.positions))


def _pooled(members: torch.Tensor, exists: torch.Tensor, ratio: int) -> torch.Tensor:
    groups = members.shape[1] // ratio
    # [entries, group, member, value or gate, part, channel]. The g-th group gives its g-th part.
    members = members.unflatten(2, (2, groups, -1)).unflatten(1, (groups, ratio))
    values, gates = torch.cat([members[:, group, :, :, group] for group in range(groups)], dim=1).unbind(2)
    weights = gates.where(exists[..., None], -torch.inf).softmax(1)
    return (values * weights).where(exists[..., None], 0).sum(1)


@custom_op("attn_sparse_mla_v4::reference_compress", any_address=True)
def compress(args: CompressArgs) -> None:
    (state, ape, gain, block_table, cache), values, gates, positions, sequences, slots, cos_sin, eps, hadamard = args
    ratio, count = len(ape), ape.numel() // len(gain)
    slots = slots.where((positions >= 0) & (positions % ratio == ratio - 1), -1)
    # A CUDA graph cannot pick out the tokens that complete an entry, and pools for all.
    tokens = (slots >= 0).nonzero()[:, 0] if checks.can_read(slots) else torch.arange(len(slots), device=slots.device)
    rows = None if values is None or gates is None else _state_rows(ape, values, gates, positions)
    back = torch.arange(count - 1, -1, -1, device=slots.device)
    for last in tokens[:, None].split(max(1, _ELEMENTS // (count * state.shape[2]))) if len(tokens) else ():
        wanted = positions[last] - back
        pages = pages_of(block_table, sequences[last], wanted, state.shape[1])
        exists = (pages >= 0) & (pages < len(state))
        members = state[pages * exists, wanted % state.shape[1]]
        if rows is not None:
            other = (last - back).clamp(min=0)
            follows = (back <= last) & (positions[other] == wanted) & (sequences[other] == sequences[last])
            in_batch = follows.flip(1).cumprod(1).flip(1).bool() & (wanted >= 0)
            members, exists = rows[other].where(in_batch[..., None], members), exists | in_batch
        pooled, first = _pooled(members, exists, ratio), positions[last[:, 0]] + 1 - ratio
        write_rows(InsertArgs(cache, slots[last[:, 0]], pooled, gain, first, cos_sin, eps, hadamard))
