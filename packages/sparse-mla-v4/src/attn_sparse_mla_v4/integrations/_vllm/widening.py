"""Long prefills read each row many times, so there it pays to widen a request's pages to bf16 once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn_sparse_mla_v4 import gather_rows

MOST_ROWS = 2**18
"""Of one pool at a time: 256 MiB at 512 channels."""
# Widening a row costs what eight reads of it lose in FP8, and the launches what half a million lose.
_READS_OF_A_ROW, _READS_OF_THE_LAUNCHES = 8, 2**19


class Run(NamedTuple):
    """Consecutive requests of a step."""

    requests: slice
    tokens: slice
    longest: int
    """The most tokens that one of them has, with those of this step."""


def runs(starts: Sequence[int], lengths: Sequence[int], first: int, tokens_of_row: int = 1) -> Iterator[Run]:
    """Of the requests from `first` on, which have these lengths. `starts` has every request's start, and the end."""
    begin, longest = first, 0
    for request, length in enumerate(lengths, first):
        if request > begin and (request + 1 - begin) * max(longest, length) > MOST_ROWS * tokens_of_row:
            yield Run(slice(begin, request), slice(starts[begin], starts[request]), longest)
            begin, longest = request, 0
        longest = max(longest, length)
    if lengths:
        end = first + len(lengths)
        yield Run(slice(begin, end), slice(starts[begin], starts[end]), longest)


class Source(NamedTuple):
    """Where a run finds the rows of some pages: in a copy, or in the cache itself."""

    table: Tensor
    """The pages' numbers there."""
    copied: Tensor | None
    """The slots that make up the copy."""

    @staticmethod
    def of(table: Tensor, page_size: int, reads: int) -> "Source":
        """For a run that reads so many rows from the table's pages."""
        if not 0 < table.numel() * page_size <= min(MOST_ROWS, (reads - _READS_OF_THE_LAUNCHES) // _READS_OF_A_ROW):
            return Source(table, None)
        slots = table[..., None] * page_size + torch.arange(page_size, dtype=table.dtype, device=table.device)
        return Source(
            torch.arange(table.numel(), dtype=table.dtype, device=table.device).view(table.shape), slots.flatten()
        )

    def rows(self, cache: Tensor) -> Tensor:
        return cache if self.copied is None else gather_rows(cache, self.copied)
