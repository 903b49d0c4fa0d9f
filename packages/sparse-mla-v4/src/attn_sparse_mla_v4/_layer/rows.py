"""Pages of rows, quantised or not."""

import torch
from torch import Tensor

from attn_sparse_mla_v4._cache import allocate_cache
from attn_sparse_mla_v4._codecs import CODECS


class Rows:
    """`kind` is a cache layout's name, or a dtype."""

    def __init__(
        self, pages: int, page_size: int, channels: int, kind: str | torch.dtype, device: torch.device
    ) -> None:
        self.page_size, self._kind = page_size, kind
        if isinstance(kind, str):
            self.cache = allocate_cache(pages, page_size, kind, device=device)
        else:
            self.cache = torch.zeros(pages, page_size, 1, channels, dtype=kind, device=device)

    def _parts(self) -> tuple[Tensor, ...]:
        pages = self.cache[:, :, 0]
        return CODECS[self._kind].layout.parts(pages) if isinstance(self._kind, str) else (pages,)

    def stored(self, slots: Tensor) -> Tensor:
        """Each row exactly as it is stored; of a quantised one, its data's bytes and then its scales'."""
        return torch.cat([part[slots // self.page_size, slots % self.page_size] for part in self._parts()], dim=-1)

    def store(self, slots: Tensor, stored: Tensor) -> None:
        parts = self._parts()
        for part, content in zip(parts, stored.split([x.shape[2] for x in parts], dim=-1), strict=True):
            part[slots // self.page_size, slots % self.page_size] = content
