"""Which pages each sequence has, on the host. A method that raises has changed nothing."""

from collections.abc import Mapping

import torch

PAGE_TOKENS = 256


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Pages:
    """Sequences share pages until one writes to them."""

    def __init__(self, sequences: int, pages: int, max_length: int) -> None:
        self.lengths = [0] * sequences
        self.table = torch.zeros(sequences, pages_for(max_length), dtype=torch.int32, device="cpu")
        self._lists: list[list[int]] = [[] for _ in range(sequences)]
        self._users, self._free = [0] * pages, list(reversed(range(pages)))

    @property
    def free(self) -> int:
        return len(self._free)

    def slots(self, sequences: torch.Tensor | int, entries: torch.Tensor, ratio: int) -> torch.Tensor:
        rows = PAGE_TOKENS // ratio
        return self.table[sequences, entries // rows].long() * rows + entries % rows

    def grow(self, lengths: Mapping[int, int]) -> tuple[list[int], list[tuple[int, int]]]:
        """Gives sequences pages of their own for new tokens. Returns those that got any, and the pages to copy."""
        needed, users = 0, dict[int, int]()
        for sequence, length in lengths.items():
            needed += pages_for(length) - len(self._lists[sequence])
            if self.lengths[sequence] % PAGE_TOKENS:
                last = self._lists[sequence][-1]
                users[last] = users.get(last, self._users[last]) - 1
                needed += users[last] > 0
        if needed > self.free:
            raise ValueError(f"the page pool is full: {needed} more pages are needed, and {self.free} are free")

        changed, copies = [], []
        for sequence, length in lengths.items():
            pages = self._lists[sequence]
            kept = len(pages)
            if self.lengths[sequence] % PAGE_TOKENS and self._users[shared := pages[-1]] > 1:
                self._users[shared] -= 1
                pages[-1], kept = self._take(), kept - 1
                copies.append((shared, pages[-1]))
            pages += [self._take() for _ in range(len(pages), pages_for(length))]
            if kept < len(pages):
                self.table[sequence, kept : len(pages)] = self.table.new_tensor(pages[kept:])
                changed.append(sequence)
            self.lengths[sequence] = length
        return changed, copies

    def _take(self) -> int:
        page = self._free.pop()
        self._users[page] = 1
        return page

    def shrink(self, sequence: int, length: int) -> None:
        while len(self._lists[sequence]) > pages_for(length):
            page = self._lists[sequence].pop()
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)
        self.lengths[sequence] = length

    def share(self, source: int, target: int) -> None:
        self.shrink(target, 0)
        self._lists[target] = list(self._lists[source])
        for page in self._lists[target]:
            self._users[page] += 1
        self.lengths[target], self.table[target] = self.lengths[source], self.table[source]
