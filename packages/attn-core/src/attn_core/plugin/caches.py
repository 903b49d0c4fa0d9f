"""Rows of paged caches: their byte layouts, quantisation and rotation. Nothing here waits for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8_MAX, OUTPUT_BLOCK, OUTPUT_FLOOR = 448.0, 128, 1e-10
VALUE_DIM = 512
"""A row's value is its first channels, up to so many."""
BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)


@dataclass(frozen=True)
class Layout:
    channels: int
    data_bytes: int
    scale_bytes: int
    """A page holds all its rows' data, and then all their scales."""

    @property
    def row_bytes(self) -> int:
        return self.data_bytes + self.scale_bytes

    def parts(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the data and the scales, each [pages, P, bytes]."""
        rows = cache.shape[1]
        data, scales = cache.flatten(1).split([rows * self.data_bytes, rows * self.scale_bytes], dim=1)
        return data.unflatten(1, (rows, self.data_bytes)), scales.unflatten(1, (rows, self.scale_bytes))


V4 = Layout(channels=512, data_bytes=576, scale_bytes=8)
V32 = Layout(channels=576, data_bytes=656, scale_bytes=0)
BY_ROW_BYTES = {layout.row_bytes: layout for layout in (V4, V32)}


def has_whole_pages(cache: Tensor) -> bool:
    """Whether each page of a [pages, P, 1, bytes] cache is one run of bytes, which no other page shares."""
    pages, rows, _, size = cache.shape
    return (
        cache.stride(3) == 1
        and (rows <= 1 or cache.stride(1) == size)
        and (pages <= 1 or cache.stride(0) >= rows * size)
    )


def scale_of(exponents: Tensor) -> Tensor:
    """UE8M0 bytes as fp32: 2 ** (e - 127)."""
    return (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)


def exponents_for(blocks: Tensor, largest: float, floor: float) -> Tensor:
    """For each fp32 block, the UE8M0 byte of the least scale that brings its magnitudes to at most `largest`."""
    top = blocks.abs().amax(-1).clamp(min=floor)
    # A tensor as the divisor, since dividing by a number may multiply by its rounded reciprocal.
    bits = (top / torch.full_like(top, largest)).view(torch.int32)
    return ((bits >> 23 & 255) + (bits & 0x7FFFFF != 0)).clamp(max=254).to(torch.uint8)


def to_fp8(x: Tensor, block: int, floor: float) -> tuple[Tensor, Tensor]:
    """e4m3 codes of x's shape, and a UE8M0 byte for each block of channels."""
    blocks = x.float().unflatten(-1, (x.shape[-1] // block, block))
    exponents = exponents_for(blocks, FP8_MAX, floor)
    codes = (blocks / scale_of(exponents)[..., None]).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes.flatten(-2), exponents


def from_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    """fp32, from bytes and one fp32 scale for each block of them."""
    blocks = codes.view(torch.float8_e4m3fn).float().unflatten(-1, (scales.shape[-1], -1))
    return (blocks * scales[..., None]).flatten(-2)


def decode(layout: Layout, data: Tensor, scales: Tensor) -> Tensor:
    """bf16 [..., channels] from the bytes of V4 or V3.2 rows."""
    if layout == V4:
        latent = from_fp8(data[..., :448], scale_of(scales[..., :7]))
    else:
        latent = from_fp8(data[..., :512], data[..., 512:528].view(torch.float32))
    return torch.cat([latent.bfloat16(), data[..., -128:].view(torch.bfloat16)], dim=-1)


def read_rows(cache: Tensor, slots: Tensor) -> Tensor:
    """The rows of a [pages, P, width] cache at slots that are in range."""
    page, row = slots // cache.shape[1], slots % cache.shape[1]
    if cache.dtype != torch.uint8:
        return cache[page, row]
    layout = BY_ROW_BYTES[cache.shape[2]]
    data, scales = layout.parts(cache)
    return decode(layout, data[page, row], scales[page, row])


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


def rotated(x: Tensor, positions: Tensor, cos_sin: Tensor, *, inverse: bool = False) -> Tensor:
    """x is [T, H, D]. A negative position leaves its row as it is, and one beyond the table turns it into NaN."""
    rows = cos_sin[positions.clamp(0, len(cos_sin) - 1)].where(positions[:, None] < len(cos_sin), torch.nan)
    cos, sin = rows[:, None].chunk(2, dim=2)
    sin = -sin if inverse else sin
    plain, rotary = x.split([x.shape[2] - cos_sin.shape[1], cos_sin.shape[1]], dim=2)
    a, b = rotary[..., 0::2], rotary[..., 1::2]
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=3).flatten(2)
    return torch.cat([plain, turned.where(positions[:, None, None] >= 0, rotary)], dim=2)
