"""Pages of rows, quantised or not."""

import torch
from torch import Tensor

from attn_sparse_mla_v4._cache import allocate_cache, write_cache
from attn_sparse_mla_v4._codecs import CODECS


class Rows:
    """`kind` is a cache layout's name, or a dtype. Nothing here waits for the device."""

    def __init__(
        self, pages: int, page_size: int, channels: int, kind: str | torch.dtype, device: torch.device
    ) -> None:
        self.page_size = page_size
        if isinstance(kind, str):
            self.cache = allocate_cache(pages, page_size, kind, device=device)
            self._parts = [part for part in CODECS[kind].layout.parts(self.cache[:, :, 0]) if part.shape[2]]
        else:
            # A spare page takes the writes that are to go nowhere.
            self.cache = torch.zeros(pages + 1, page_size, 1, channels, dtype=kind, device=device)
            self._parts = [self.cache[:, :, 0]]

    def write(self, slots: Tensor, rows: Tensor) -> None:
        """A slot of -1 writes nothing."""
        if self.cache.dtype == torch.uint8:
            write_cache(self.cache, slots, rows)
        else:
            self.cache.view(-1, self.cache.shape[3])[slots] = rows.to(self.cache.dtype)

    def stored(self, slots: Tensor) -> Tensor:
        """Each row exactly as it is stored; of a quantised one, its data's bytes and then its scales'."""
        return torch.cat([part[slots // self.page_size, slots % self.page_size] for part in self._parts], dim=-1)

    def store(self, slots: Tensor, stored: Tensor) -> None:
        for part, content in zip(self._parts, stored.split([x.shape[2] for x in self._parts], dim=-1), strict=True):
            part[slots // self.page_size, slots % self.page_size] = content
