"""How each cache layout turns rows into bytes. Reading them back is in `caches.Layout`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import caches

FP8_FLOOR = 1e-4
_V41_FLOOR = FP8_FLOOR * caches.FP8_MAX  # V4.1 puts the floor on the scale
_MXFP4_FLOOR = caches.FP4_MAX * 2.0**-126


class Codec(NamedTuple):
    layout: caches.Layout
    page_multiple: int
    """Pages are padded to a multiple of so many bytes, which is what other libraries' kernels need."""
    pieces: Callable[[Tensor], tuple[Tensor, ...]]
    """From rows [N, channels] to what their bytes are made of, in order."""

    def encode(self, rows: Tensor) -> tuple[Tensor, ...]:
        """The bytes of the rows' data, and of their scales."""
        whole = torch.cat([_bytes(piece) for piece in self.pieces(rows)], dim=1)
        return tuple(part.contiguous() for part in whole.split([self.layout.data_bytes, self.layout.scale_bytes], 1))

    def write(self, cache: Tensor, slots: Tensor, rows: Tensor) -> None:
        """Into a [pages, P, bytes] cache that has some rows."""
        for part, content in zip(self.layout.parts(cache), self.encode(rows), strict=True):
            caches.scatter(part, slots, content)


def _bytes(x: Tensor) -> Tensor:
    # Through one axis, since a last one of size 1 may have any stride.
    return x.contiguous().view(-1).view(torch.uint8).view(len(x), x.shape[1] * x.element_size())


def _fp4_codes(blocks: Tensor, scales: Tensor) -> Tensor:
    size = (blocks / scales[..., None]).abs().clamp(max=caches.FP4_MAX).nan_to_num(caches.FP4_MAX)
    # The magnitudes 0 to 2 step by 0.5, then come 3, 4 and 6. Rounding a code sends ties to the even one.
    index = torch.where(size <= 2, (2 * size).round(), torch.where(size <= 4, size.round() + 2, (size / 2).round() + 4))
    codes = (index.to(torch.uint8) | blocks.signbit().to(torch.uint8) << 3).flatten(1)
    return codes[:, 0::2] | codes[:, 1::2] << 4


def to_mxfp4(rows: Tensor) -> tuple[Tensor, Tensor]:
    blocks = rows.float().unflatten(1, (-1, 32))
    exponents = caches.exponents_for(blocks, caches.FP4_MAX, _MXFP4_FLOOR)
    return _fp4_codes(blocks, caches.scale_of(exponents)), exponents


def from_mxfp4(data: Tensor, scales: Tensor) -> Tensor:
    return caches.from_fp4(data, caches.scale_of(scales)).bfloat16()


def _v4(rows: Tensor) -> tuple[Tensor, ...]:
    codes, exponents = caches.to_fp8(rows[:, :448], 64, FP8_FLOOR)
    return codes, rows[:, 448:].bfloat16(), torch.nn.functional.pad(exponents, (0, 1))


def _with_fp32_scales(rows: Tensor) -> tuple[Tensor, ...]:
    codes, exponents = caches.to_fp8(rows[:, :512], 128, FP8_FLOOR)
    return codes, caches.scale_of(exponents), rows[:, 512:].bfloat16()


def _v41(rows: Tensor) -> tuple[Tensor, ...]:
    return caches.to_fp8(rows, 32, _V41_FLOOR)


def _v41_fp4(rows: Tensor) -> tuple[Tensor, ...]:
    blocks = rows.float().unflatten(1, (-1, 16))
    top = blocks.abs().amax(2)
    scales = (top / torch.full_like(top, caches.FP4_MAX)).clamp(2.0**-9, caches.FP8_MAX).to(torch.float8_e4m3fn)
    return _fp4_codes(blocks, scales.float()), scales


def _decode_index_fp8(rows: Tensor) -> Tensor:
    return caches.from_fp8(rows[..., :128], rows[..., 128:].view(torch.float32))


def _decode_index_mxfp4(rows: Tensor) -> Tensor:
    return caches.from_fp4(rows[..., :64], caches.scale_of(rows[..., 64:]))


_WRITERS = {
    "v4": _v4,
    **dict.fromkeys(("v3.2", "v3.2-no-rope"), _with_fp32_scales),
    **dict.fromkeys(("v4.1", "v4.1-split"), _v41),
    **dict.fromkeys(("v4.1-fp4", "v4.1-fp4-split"), _v41_fp4),
}
CODECS = {
    **{name: Codec(each, each.data_bytes, _WRITERS[name]) for name, each in caches.LAYOUTS.items()},
    "index-fp8": Codec(caches.Layout("index-fp8", 128, 128, 4, _decode_index_fp8), 16, _with_fp32_scales),
    "index-mxfp4": Codec(caches.Layout("index-mxfp4", 128, 64, 4, _decode_index_mxfp4), 16, to_mxfp4),
}
