"""Conformance scenarios of `learned_topk`. They are judged by Python's own sort, and must match it exactly."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from attn_core.plugin.conformance import Inputs, Scenario, require
from attn_sparse_mla_v4._ops.topk.api import learned_topk

_UNWRITTEN, _PAGE = -7, 48


def selection(values: Sequence[float], k: int) -> list[int]:
    ranked = sorted(range(len(values)), key=lambda i: (0, 0.0) if math.isnan(values[i]) else (1, -values[i]))
    return sorted(ranked[:k]) + [-1] * (k - len(values))


@dataclass(frozen=True)
class TopkProblem:
    logits: Tensor
    k: int
    starts: Tensor | None = None
    ends: Tensor | None = None
    ordered: bool = True
    table: Tensor | None = None
    sequences: Tensor | None = None

    def launch(self, backend: str) -> Tensor:
        """The result, with a margin on each side."""
        buffer = torch.full((len(self.logits), self.k + 2), _UNWRITTEN, dtype=torch.int32, device=self.logits.device)
        out = buffer[:, 1:-1]
        learned_topk(
            self.logits,
            self.k,
            row_starts=self.starts,
            row_ends=self.ends,
            ordered=self.ordered,
            block_table=self.table,
            page_size=None if self.table is None else _PAGE,
            sequences=self.sequences,
            out=out,
            backend=backend,
        )
        return buffer

    def _slots(self, row: int, positions: list[int]) -> list[int]:
        if self.table is None:
            return positions
        sequence = row if self.sequences is None else int(self.sequences[row])
        pages = dict(enumerate(self.table[sequence].tolist())) if 0 <= sequence < len(self.table) else {}
        slots = [pages.get(position // _PAGE, -1) * _PAGE + position % _PAGE for position in positions]
        return [slot if 0 <= slot < 2**31 else -1 for slot in slots]

    def check(self, backend: str) -> None:
        for row, (got, values) in enumerate(zip(self.launch(backend).tolist(), self.logits.tolist(), strict=True)):
            start = 0 if self.starts is None else max(0, int(self.starts[row]))
            end = len(values) if self.ends is None else max(0, int(self.ends[row]))
            chosen = self._slots(row, selection(values[start:end], self.k))
            expected = [_UNWRITTEN, *chosen, _UNWRITTEN]
            if not self.ordered:
                found = slice(1, 1 + min(self.k, len(values[start:end])))
                got[found], expected[found] = sorted(got[found]), sorted(expected[found])
            wrong = [(i - 1, a, b) for i, (a, b) in enumerate(zip(got, expected, strict=True)) if a != b]
            require(not wrong, f"row {row} differs; the first places, with what they hold and should: {wrong[:3]}")


def _problem(
    inputs: Inputs, *, columns: int = 9001, k: int = 512, change: Callable[[Tensor], Tensor] = torch.clone
) -> TopkProblem:
    return TopkProblem(change(inputs.normal(3, columns)), k)


def _few_positive(x: Tensor) -> Tensor:
    return x.where(x >= x.topk(100).values[:, -1:], 0)


def _special(x: Tensor) -> Tensor:
    """The cut falls among the NaNs in one row, among the zeros in the next, and among the -inf in the last."""
    table = torch.tensor([math.nan, -math.nan, math.inf, 1e-40, 0.0, -0.0, -1e-40, -math.inf]).to(x)
    position = torch.arange(x.shape[1], device=x.device)
    rows = table[position % 8], table[3 + position % 5], table[-1].expand(x.shape[1])
    return torch.stack([row.where((position % 97 != 0), table[position % 4]) for row in rows])


def _neighbours(x: Tensor) -> Tensor:
    """Values that differ only in their last bits."""
    return 1 + (x * 60).round().abs() * torch.finfo(x.dtype).eps


def _misleading(x: Tensor) -> Tensor:
    """One in every 16 bytes is higher than all others, but only where a sample of 256 evenly spread sectors looks."""
    position, width = torch.arange(x.shape[1], device=x.device), 16 // x.itemsize
    return x + 9 * ((position % (x.shape[1] // 256) < 2 * width) & (position % width == 0))


def _crowded(x: Tensor) -> Tensor:
    """Such a sample sees only low values, so that nearly all others reach its threshold."""
    return x - 9 * (torch.arange(x.shape[1], device=x.device) % (x.shape[1] // 256) < 16)


def _bounded(inputs: Inputs, *, with_starts: bool = True, with_ends: bool = True, columns: int = 7000) -> TopkProblem:
    """Every alignment of a start, and every kind of range. What lies outside is NaN, which would win."""
    far = 2**31 - 1
    bounds = [(0, 0), (9, 3), (1, 64), (2, 66), (3, 68), (5, 2053), (6, 4103), (-9, far), (far, -far)]
    bounds += [(columns - 70, columns + 1), (7, columns - 2), (1, columns // 2)]
    starts, ends = torch.tensor(bounds, dtype=torch.int32, device=inputs.device).unbind(1)
    position = torch.arange(columns, device=inputs.device)
    outside = (position < starts[:, None]) & with_starts | (position >= ends[:, None]) & with_ends
    logits = torch.full((len(bounds), columns + 4), torch.nan, dtype=inputs.dtype, device=inputs.device)[:, 1:-3]
    logits.copy_(inputs.normal(*logits.shape).masked_fill(outside, torch.nan))
    return TopkProblem(logits, 64, starts if with_starts else None, ends if with_ends else None)


def _paged(inputs: Inputs, *, with_sequences: bool) -> TopkProblem:
    """The table ends before the longest rows do, and has pages that are negative or too far for an int32."""
    problem = _bounded(inputs)
    rows = len(problem.logits)
    table = torch.randint(2**20, (3 if with_sequences else rows, 120), generator=inputs.generator).int()
    table[:, 1::9], table[:, 2::9] = -1, 2**31 - 1
    sequences = torch.arange(rows, device=inputs.device) % 5 - 1 if with_sequences else None
    return replace(problem, table=table.to(inputs.device), sequences=sequences)


def _unordered(scenario: Callable[[Inputs], TopkProblem], inputs: Inputs) -> TopkProblem:
    return replace(scenario(inputs), ordered=False)


_long = partial(_problem, columns=65536)
_ORDERED: dict[str, Callable[[Inputs], TopkProblem]] = {
    **{f"k_{k}": partial(_problem, k=k) for k in (1, 100, 512, 1024, 2048, 2049)},
    **{f"columns_{columns}": partial(_problem, columns=columns) for columns in (0, 1, 512, 513, 4096, 4097, 70000)},
    "few_positive": partial(_problem, columns=8320, k=2048, change=_few_positive),
    "all_equal": partial(_problem, change=torch.ones_like),
    "few_values": partial(_problem, k=2048, change=torch.round),
    "special_values": partial(_problem, k=2048, change=_special),
    "neighbours": partial(_problem, change=_neighbours),
    "rising": partial(_problem, columns=20000, k=2048, change=lambda x: x.sort().values),
    "falling": partial(_problem, change=lambda x: x.sort(descending=True).values),
    "misleading_sample": partial(_problem, columns=8192, k=1024, change=_misleading),
    "bounds": _bounded,
    "starts_only": partial(_bounded, with_ends=False),
    "ends_only": partial(_bounded, with_starts=False),
    "block_table": partial(_paged, with_sequences=False),
    "block_table_with_sequences": partial(_paged, with_sequences=True),
    "long_with_bounds": partial(_bounded, columns=40000),
    "long_all_equal": partial(_long, k=2048, change=torch.ones_like),
    "long_special_values": partial(_long, k=2048, change=_special),
    "long_misleading_sample": partial(_long, k=1024, change=_misleading),
    "long_crowded": partial(_long, k=2048, change=_crowded),
}
_ALSO_UNORDERED = ("k_2048", "columns_70000", "few_values", "bounds", "block_table", "long_crowded")
SCENARIOS: dict[str, Scenario] = {
    **_ORDERED,
    **{f"unordered_{name}": partial(_unordered, _ORDERED[name]) for name in _ALSO_UNORDERED},
}
