"""How each cache layout turns rows into bytes and back."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import caches

FP8_FLOOR, _FP4_MAX = 1e-4, 6.0
_FP4_FLOOR = _FP4_MAX * 2.0**-126


class Codec(NamedTuple):
    layout: caches.Layout
    page_multiple: int
    """Pages are padded to a multiple of so many bytes, which is what other libraries' kernels need."""
    encode: Callable[[Tensor], tuple[Tensor, Tensor]]
    """From rows [N, channels] to the bytes of their data and of their scales."""
    decode: Callable[[Tensor, Tensor], Tensor]


def _bytes(x: Tensor) -> Tensor:
    # Through one axis, since a last one of size 1 may have any stride.
    return x.contiguous().view(-1).view(torch.uint8).view(len(x), x.shape[1] * x.element_size())


def _encode_v4(rows: Tensor) -> tuple[Tensor, Tensor]:
    codes, exponents = caches.to_fp8(rows[:, :448], 64, FP8_FLOOR)
    data = torch.cat([_bytes(codes), _bytes(rows[:, 448:].bfloat16())], dim=1)
    return data, torch.nn.functional.pad(exponents, (0, 1))


def _encode_v32(rows: Tensor) -> tuple[Tensor, Tensor]:
    codes, exponents = caches.to_fp8(rows[:, :512], 128, FP8_FLOOR)
    parts = (codes, caches.scale_of(exponents), rows[:, 512:].bfloat16())
    return torch.cat([_bytes(part) for part in parts], dim=1), exponents[:, :0]


def _encode_index_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    codes, exponents = caches.to_fp8(rows, 128, FP8_FLOOR)
    return _bytes(codes), _bytes(caches.scale_of(exponents))


def _decode_index_fp8(data: Tensor, scales: Tensor) -> Tensor:
    return caches.from_fp8(data, scales.view(torch.float32)).bfloat16()


def to_mxfp4(rows: Tensor) -> tuple[Tensor, Tensor]:
    blocks = rows.float().unflatten(1, (-1, 32))
    exponents = caches.exponents_for(blocks, _FP4_MAX, _FP4_FLOOR)
    size = (blocks / caches.scale_of(exponents)[..., None]).abs().clamp(max=_FP4_MAX).nan_to_num(_FP4_MAX)
    # The magnitudes 0 to 2 step by 0.5, then come 3, 4 and 6. Rounding a code sends ties to the even one.
    index = torch.where(size <= 2, (2 * size).round(), torch.where(size <= 4, size.round() + 2, (size / 2).round() + 4))
    codes = (index.to(torch.uint8) | blocks.signbit().to(torch.uint8) << 3).flatten(1)
    return codes[:, 0::2] | codes[:, 1::2] << 4, exponents


def from_mxfp4(data: Tensor, scales: Tensor) -> Tensor:
    codes = torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).unflatten(-1, (-1, 32))
    index = (codes & 7).float()
    size = torch.where(index <= 4, index / 2, torch.where(index <= 6, index - 2, _FP4_MAX))
    return (size.where(codes < 8, -size) * caches.scale_of(scales)[..., None]).flatten(-2).bfloat16()


CODECS = {
    "v4": Codec(caches.V4, 576, _encode_v4, partial(caches.decode, caches.V4)),
    "v3.2": Codec(caches.V32, 656, _encode_v32, partial(caches.decode, caches.V32)),
    "index-fp8": Codec(caches.Layout(128, 128, 4), 16, _encode_index_fp8, _decode_index_fp8),
    "index-mxfp4": Codec(caches.Layout(128, 64, 4), 16, to_mxfp4, from_mxfp4),
}
BY_ROW_BYTES = {codec.layout.row_bytes: codec for codec in CODECS.values()}
