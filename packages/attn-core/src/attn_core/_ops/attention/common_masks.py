from collections.abc import Sequence

import torch

from attn_core._ops.attention.masks import CAUSAL, FULL, Intervals, Mask, Slices, plain
from attn_core.plugin import checks

Device = torch.device | str | None


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        checks.check_count(name, count, 0, bits=30)


def _slices(rows: Sequence[tuple[int, int, int, int, int]], device: Device) -> Slices:
    table = torch.tensor(rows, dtype=torch.int32, device=device)
    return Slices(table[:, :2], table[:, 2:4], table[:, 4])


def documents(offsets: torch.Tensor, *, causal: bool = True) -> Slices:
    """Packed documents that see only themselves. Document d has the tokens `offsets[d]:offsets[d + 1]`."""
    checks.check_tensor("offsets", offsets, (torch.int32, torch.int64), None)
    checks.check_flag("causal", causal)
    if offsets.ndim != 1 or len(offsets) < 2:
        raise ValueError(f"offsets has shape {tuple(offsets.shape)}; it takes [documents + 1]")
    ranges = offsets.int().unfold(0, 2, 1)
    if not causal or torch.compiler.is_compiling():
        return Slices(ranges, ranges, ranges.new_full(ranges.shape[:1], CAUSAL) if causal else None)
    with torch.inference_mode(False):  # so that PyTorch counts the writes to it
        types = torch.full(ranges.shape[:1], CAUSAL, dtype=torch.int32, device=offsets.device)
    types.is_all_causal = True  # type: ignore[attr-defined]
    return Slices(ranges, ranges, types)


def is_documents(mask: Mask | None) -> bool:
    """Whether `documents` has made the mask. Its ranges then overlap in memory, so each begins where one has ended."""
    if mask is None or torch.compiler.is_compiling() or not isinstance(mask := plain(mask), Slices):
        return False
    is_uniform = mask.types is None or (hasattr(mask.types, "is_all_causal") and not mask.types._version)
    return is_uniform and mask.q_ranges is mask.k_ranges and mask.q_ranges.stride(0) == mask.q_ranges.stride(1)


def document_offsets(mask: Slices) -> torch.Tensor:
    """Of a mask for which `is_documents` holds. They never fall, so zeros after the last are empty documents."""
    return torch.cat([mask.q_ranges[:1, 0], mask.q_ranges[:, 1]]).cummax(0).values


def prefix_lm(prefix: int, length: int, *, device: Device = None) -> Slices:
    """Of `length` tokens, all see the first `prefix`, and the others are causal."""
    _check_counts(prefix=prefix, length=length)
    if prefix > length:
        raise ValueError(f"prefix is {prefix}; it takes at most length, {length}")
    return _slices([(0, prefix, 0, prefix, FULL), (prefix, length, 0, length, CAUSAL)], device)


def hstu(context: int, history: int, targets: int, *, group: int = 1, device: Device = None) -> Intervals:
    """Context sees context and history, and history is causal. A target sees those two, and its group causally."""
    _check_counts(context=context, history=history, targets=targets)
    checks.check_count("group", group, 1)
    end, row = context + history, torch.arange(context + history + targets, dtype=torch.int32, device=device)
    first = (row + 1).clamp(max=end).where(row >= context, end)
    return Intervals(torch.stack([first, (row - (row - end) % group) * (row >= end), (row + 1) * (row >= end)]))


def multi_token_step(committed: int, cached: int, *, block: int = 6, device: Device = None) -> Slices:
    """LocateAnything's step, with `committed - cached + block` queries and `committed + block` keys.

    The committed tokens are causal. The block sees all keys but the last committed one, which it repeats.
    """
    _check_counts(committed=committed, cached=cached, block=block)
    if not committed or cached > committed:
        raise ValueError(f"committed is {committed}; it takes at least 1, and at least cached, {cached}")
    new = committed - cached
    return _slices(
        [
            (0, new, 0, committed, CAUSAL),
            (new, new + block, 0, committed - 1, FULL),
            (new, new + block, committed, committed + block, FULL),
        ],
        device,
    )
