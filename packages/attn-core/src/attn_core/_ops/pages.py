"""Rows of a paged cache, by slot. Nothing here waits for the device."""

import torch
from torch import Tensor


def _in_range(pages: Tensor, slots: Tensor) -> Tensor:
    return (slots >= 0) & (slots.long() < pages.shape[0] * pages.shape[1])


def scatter(pages: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Into [pages, P, ...], of which there is at least one row. A slot out of range writes nothing."""
    # Dropping rows would wait for the device. So they repeat a valid row's write, or if there is none rewrite slot 0.
    valid = _in_range(pages, slots)
    source = torch.arange(len(valid), device=pages.device).where(valid, valid.int().argmax())
    targets = (slots * valid)[source].long()
    pages[targets // pages.shape[1], targets % pages.shape[1]] = rows[source].where(valid.any(), pages[0, 0])


def gather(pages: Tensor, slots: Tensor) -> Tensor:
    """From [pages, P, width], of which there is at least one row. A slot out of range gives zeros."""
    valid = _in_range(pages, slots)
    targets = (slots * valid).long()
    return pages[targets // pages.shape[1], targets % pages.shape[1]].masked_fill_(~valid[..., None], 0)
