"""Pages of rows, quantised or not."""

import torch

from attn_sparse_mla_v4 import _cache, _codecs


class Rows:
    """`kind` is a cache layout's name, or a dtype."""

    def __init__(
        self, pages: int, page_size: int, channels: int, kind: str | torch.dtype, device: torch.device
    ) -> None:
        self.page_size, self._kind = page_size, kind
        if isinstance(kind, str):
            self.cache = _cache.allocate_cache(pages, page_size, kind, device=device)
        else:
            self.cache = torch.zeros(pages, page_size, 1, channels, dtype=kind, device=device)

    def _parts(self) -> tuple[torch.Tensor, ...]:
        pages = self.cache[:, :, 0]
        return _codecs.CODECS[self._kind].layout.parts(pages) if isinstance(self._kind, str) else (pages,)

    def stored(self, slots: torch.Tensor) -> torch.Tensor:
        """Each row exactly as it is stored; of a quantised one, its data's bytes and then its scales'."""
        return torch.cat([part[slots // self.page_size, slots % self.page_size] for part in self._parts()], dim=-1)

    def store(self, slots: torch.Tensor, stored: torch.Tensor) -> None:
        parts = self._parts()
        for part, content in zip(parts, stored.split([x.shape[2] for x in parts], dim=-1), strict=True):
            part[slots // self.page_size, slots % self.page_size] = content
