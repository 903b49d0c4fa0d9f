"""The mask types, and their dense expansion. A cell that is listed twice is visible once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from attn_core.plugin import checks

T = TypeVar("T")

FULL, CAUSAL, INVCAUSAL, BICAUSAL = range(4)
_MOST_PLANS = 8


@dataclass(frozen=True)
class Slices:
    """Rectangles in any order, which all sequences and heads share. They are MagiAttention's."""

    q_ranges: Tensor
    """int32 [N, 2], half-open."""
    k_ranges: Tensor
    types: Tensor | None = None
    """int32 [N]; by default FULL. CAUSAL hides the keys after the diagonal through the bottom-right corner, INVCAUSAL
    those before the one through the top-left corner, and BICAUSAL both. Another type shows nothing."""


@dataclass(frozen=True)
class Intervals:
    """With F its column of `bounds`, a query sees the keys 0:F[0], F[1]:F[2], F[3]:F[4] and so on."""

    bounds: Tensor
    """int32 [n, S] or [B or 1, H or 1, n, S], where n is odd and S at least Sq."""


@dataclass(frozen=True)
class BlockLists:
    """The blocks of keys that each block of queries sees. An index out of range, such as -1, is ignored."""

    indices: Tensor
    """int32 [B or 1, H or 1, ceil(Sq / block_size[0]), M]."""
    counts: Tensor | None = None
    """int32, with the first three axes of `indices`: how many are used. By default all M."""
    block_size: tuple[int, int] = (128, 128)
    """Of queries and of keys."""

    def listed(self) -> Tensor:
        """The indices, with -1 beyond their counts."""
        if self.counts is None:
            return self.indices
        return self.indices.where(
            torch.arange(self.indices.shape[3], device=self.indices.device) < self.counts[..., None], -1
        )


Plain = Tensor | Slices | Intervals | BlockLists


@dataclass(frozen=True)
class Prepared:
    """A mask that keeps what backends have planned for it, for all later calls with the same shapes."""

    mask: Plain
    _plans: dict[Hashable, tuple[tuple[int, ...], Any]] = field(default_factory=dict, init=False, compare=False)

    def __reduce__(self) -> tuple[type, tuple[Plain]]:
        return Prepared, (self.mask,)

    def forget(self) -> None:
        self._plans.clear()

    def tensors(self) -> list[Tensor]:
        parts = [self.mask] if isinstance(self.mask, Tensor) else vars(self.mask).values()
        return [x for x in parts if isinstance(x, Tensor)]

    def sees_writes(self) -> bool:
        """PyTorch counts the writes to a tensor, but not to an inference tensor, nor between the runs of a graph."""
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return False
        return not any(
            x.is_inference() or (x.is_cuda and torch.cuda.is_current_stream_capturing()) for x in self.tensors()
        )

    def plan(self, key: Hashable, make: Callable[[], T], *, is_guarded: bool = False) -> T:
        """For a backend: `make()`, remembered under the key until the mask is written to.

        Where a write could go unnoticed it is made anew, unless the caller guards against that itself.
        """
        if not is_guarded and not self.sees_writes():
            return make()
        # A backward cannot save what was made in inference mode.
        key = key, torch.is_inference_mode_enabled()
        versions = tuple(0 if x.is_inference() else x._version for x in self.tensors())
        if (kept := self._plans.get(key)) is None or kept[0] != versions:
            if len(self._plans) >= _MOST_PLANS:
                self.forget()
            kept = self._plans[key] = versions, make()
        return kept[1]


Mask = Plain | Prepared


def plain(mask: Mask) -> Plain:
    return mask.mask if isinstance(mask, Prepared) else mask


def planned(mask: Mask | None, key: Hashable, make: Callable[[], T]) -> T:
    return mask.plan(key, make) if isinstance(mask, Prepared) else make()


def _check(name: str, x: Tensor, device: torch.device, is_right: bool, wanted: str) -> None:
    if x.device != device:
        raise ValueError(f"{name} is on device {x.device}; it must be on q's device, {device}")
    if not is_right:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it takes {wanted}")


def _broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], full[::-1], strict=False)
    return len(shape) <= len(full) and all(size == 1 or size == wanted for size, wanted in pairs)


def _ints(name: str, x: Tensor) -> Tensor:
    checks.check_tensor(name, x, (torch.int32,), None)
    return x


def _check_slices(mask: Slices, full: tuple[int, ...], device: torch.device) -> None:
    count = _ints("mask.q_ranges", mask.q_ranges).shape[:1]
    for name, x, end in (("mask.q_ranges", mask.q_ranges, full[2]), ("mask.k_ranges", mask.k_ranges, full[3])):
        _check(name, _ints(name, x), device, x.shape == (*count, 2), "[N, 2], a row for each slice")
        if checks.reads_contents(x):
            checks.check_range(name, x, 0, end)
            checks.check_range(f"the length of {name}", x[:, 1] - x[:, 0], 0, end)
    if mask.types is not None:
        _check("mask.types", _ints("mask.types", mask.types), device, mask.types.shape == count, f"{list(count)}")
        if checks.reads_contents(mask.types):
            checks.check_range("mask.types", mask.types, FULL, BICAUSAL)


def _check_blocks(mask: BlockLists, full: tuple[int, ...], device: torch.device) -> None:
    sizes, indices = mask.block_size, _ints("mask.indices", mask.indices)
    if not isinstance(sizes, tuple) or len(sizes) != 2 or not all(checks.is_int(x) and 0 < x < 2**30 for x in sizes):
        raise ValueError(f"mask.block_size is {sizes!r}; it takes a tuple of two ints from 1")
    blocks = -(-full[2] // sizes[0])
    is_right = indices.ndim == 4 and _broadcasts(indices.shape[:2], full[:2]) and indices.shape[2] == blocks
    _check("mask.indices", indices, device, is_right, f"[{full[0]} or 1, {full[1]} or 1, {blocks}, M]")
    if mask.counts is not None:
        is_right = _ints("mask.counts", mask.counts).shape == indices.shape[:3]
        _check("mask.counts", mask.counts, device, is_right, f"{list(indices.shape[:3])}")


def check_mask(mask: Mask, full: tuple[int, ...], device: torch.device) -> None:
    """`full` is [B, H, Sq, Sk]."""
    if isinstance(mask, Prepared):
        check_mask(mask.mask, full, device)
    elif isinstance(mask, Slices):
        _check_slices(mask, full, device)
    elif isinstance(mask, BlockLists):
        _check_blocks(mask, full, device)
    elif isinstance(mask, Intervals):
        shape = _ints("mask.bounds", mask.bounds).shape
        is_right = (
            len(shape) in (2, 4) and _broadcasts(shape[:-2], full[:2]) and shape[-2] % 2 == 1 and shape[-1] >= full[2]
        )
        _check(
            "mask.bounds",
            mask.bounds,
            device,
            is_right,
            f"[n, S] or [B or 1, H or 1, n, S], with an odd n and S from {full[2]}",
        )
    elif not isinstance(mask, Tensor):
        raise TypeError(f"mask has type {type(mask).__name__}; it takes a torch.Tensor or a type of attn_core.masks")
    else:
        checks.check_tensor("mask", mask, (torch.bool,), device)
        if not _broadcasts(mask.shape, full):
            raise ValueError(
                f"mask has shape {tuple(mask.shape)}; it must broadcast to [batch, heads, queries, keys] = {full}"
            )


def intervals_of(mask: Slices | Intervals | BlockLists, rows: slice) -> tuple[Tensor, Tensor]:
    """Low and high bounds, [B or 1, H or 1, rows, N]. They may overlap, be empty or lie outside the keys."""
    if isinstance(mask, Intervals):
        bounds = torch.nn.functional.pad(mask.bounds[(None,) * (4 - mask.bounds.ndim)][..., rows], (0, 0, 1, 0)).mT
        return bounds[..., 0::2], bounds[..., 1::2]
    if isinstance(mask, BlockLists):
        query = torch.arange(rows.start, rows.stop, device=mask.indices.device)
        starts = mask.listed()[:, :, query // mask.block_size[0]].long() * mask.block_size[1]
        return starts, starts + mask.block_size[1]
    query = torch.arange(rows.start, rows.stop, device=mask.q_ranges.device)[None, None, :, None]
    (q0, q1), (k0, k1) = mask.q_ranges.long().unbind(1), mask.k_ranges.long().unbind(1)
    types = torch.zeros_like(q0) if mask.types is None else mask.types
    lows, highs = k0 + (query - q0) * (types & 2 != 0), k1 + (query + 1 - q1) * (types & 1 != 0)
    return lows, highs.where((query >= q0) & (query < q1) & (types >= 0) & (types < 4), 0)


def _union(lows: Tensor, highs: Tensor, keys: int) -> Tensor:
    """From intervals [..., N] to bool [..., keys]."""
    lows, highs = lows.long().clamp(0, keys), highs.long().clamp(0, keys)
    counts = (lows < highs).int()
    changes = counts.new_zeros(*lows.shape[:-1], keys + 1).scatter_add(-1, lows, counts).scatter_add(-1, highs, -counts)
    return changes[..., :keys].cumsum(-1) > 0


def rows_of(mask: Mask, rows: slice, keys: int) -> Tensor:
    """bool [B or 1, H or 1, rows or 1, keys or 1]."""
    if not isinstance(mask := plain(mask), Tensor):
        return _union(*intervals_of(mask, rows), keys)
    whole = mask[(None,) * (4 - mask.ndim)]
    return whole if whole.shape[2] == 1 else whole[:, :, rows]


def dense(mask: Mask, queries: int, keys: int) -> Tensor:
    """bool [B or 1, H or 1, queries, keys], on the mask's device."""
    mask = plain(mask)
    first = next(iter(vars(mask).values())) if isinstance(mask, (Slices, Intervals, BlockLists)) else mask
    checks.check_tensor("mask", first, (torch.bool, torch.int32), None)
    lead = (1, 1) if isinstance(mask, Slices) else (1, 1, *first.shape[:-2])[-2:]
    check_mask(mask, (*lead, queries, keys), first.device)
    return rows_of(mask, slice(0, queries), keys).expand(-1, -1, queries, keys)
