"""Rows in parts, for work whose memory is bounded."""


def slices(rows: int, step: int) -> list[slice]:
    """Of `step` rows each. The last one stops at `rows`."""
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]
