"""Rows of paged caches: their byte layouts, quantisation and rotation. Nothing here waits for the device."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from attn_core._dispatch.errors import one_of

FP8_MAX, FP4_MAX, OUTPUT_BLOCK, OUTPUT_FLOOR = 448.0, 6.0, 128, 1e-10
VALUE_DIM = 512
"""A row's value is its first channels, up to so many."""
BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)


@dataclass(frozen=True)
class Layout:
    """A page holds the first `data_bytes` of all its rows, and then their other `scale_bytes`."""

    name: str
    channels: int
    data_bytes: int
    scale_bytes: int
    decode: Callable[[Tensor], Tensor]
    """From the bytes of whole rows to their channels in fp32."""

    @property
    def row_bytes(self) -> int:
        return self.data_bytes + self.scale_bytes

    def parts(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the data and the scales, each [pages, P, bytes]."""
        rows = cache.shape[1]
        data, scales = cache.flatten(1).split([rows * self.data_bytes, rows * self.scale_bytes], dim=1)
        return data.unflatten(1, (rows, self.data_bytes)), scales.unflatten(1, (rows, self.scale_bytes))

    def read(self, cache: Tensor, slots: Tensor) -> Tensor:
        """bf16 rows of a [pages, P, bytes] cache that has some. A slot out of range gives zeros."""
        return self.decode(torch.cat([gather(part, slots) for part in self.parts(cache)], dim=-1)).bfloat16()


def layout_of(name: str, cache: Tensor, argument: str, layout: object, layouts: Iterable[Layout]) -> Layout:
    """Which of `layouts` a cache of bytes has. `layout` is its name, or None if the size of a row tells for certain."""
    shape, layouts = tuple(cache.shape), list(layouts)
    named = [each for each in layouts if layout is None or layout == each.name]
    if not named and layout is not None:
        raise ValueError(f"{argument} is {layout!r}; here it takes {one_of(repr(each.name) for each in layouts)}")
    fitting = [each for each in named if shape[2:] == (1, each.row_bytes)]
    if not fitting:
        sizes = one_of(dict.fromkeys(each.row_bytes for each in named))
        raise ValueError(f"{name} has shape {shape}; it takes [pages, P, 1, {sizes}]")
    if len(fitting) > 1:
        names = one_of(repr(each.name) for each in fitting)
        raise ValueError(f"{argument} is None, and rows of {shape[3]} bytes can have several layouts; it takes {names}")
    return fitting[0]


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


def from_fp4(codes: Tensor, scales: Tensor) -> Tensor:
    """fp32, from bytes of two e2m1 codes, the even channel's low, and one fp32 scale for each block of channels."""
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).unflatten(-1, (scales.shape[-1], -1))
    index = (nibbles & 7).float()
    size = torch.where(index <= 4, index / 2, torch.where(index <= 6, index - 2, FP4_MAX))
    return (size.where(nibbles < 8, -size) * scales[..., None]).flatten(-2)


def _decode_v4(rows: Tensor) -> Tensor:
    latent = from_fp8(rows[..., :448], scale_of(rows[..., 576:583]))
    return torch.cat([latent, rows[..., 448:576].view(torch.bfloat16).float()], dim=-1)


def _decode_v32(rows: Tensor) -> Tensor:
    latent = from_fp8(rows[..., :512], rows[..., 512:528].view(torch.float32))
    return latent if rows.shape[-1] == 528 else torch.cat([latent, rows[..., 528:].view(torch.bfloat16).float()], -1)


def _decode_v41(rows: Tensor) -> Tensor:
    return from_fp8(rows[..., :512], scale_of(rows[..., 512:]))


def _decode_v41_fp4(rows: Tensor) -> Tensor:
    return from_fp4(rows[..., :256], rows[..., 256:].view(torch.float8_e4m3fn).float())


LAYOUTS = {
    each.name: each
    for each in (
        Layout("v4", 512, 576, 8, _decode_v4),
        Layout("v3.2", 576, 656, 0, _decode_v32),
        Layout("v3.2-no-rope", 512, 528, 0, _decode_v32),
        Layout("v4.1", 512, 528, 0, _decode_v41),
        Layout("v4.1-split", 512, 512, 16, _decode_v41),
        Layout("v4.1-fp4", 512, 288, 0, _decode_v41_fp4),
        Layout("v4.1-fp4-split", 512, 256, 32, _decode_v41_fp4),
    )
}
"""Those that `sparse_mla` reads."""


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


def add_rows(sums: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Adds rows [..., D] to those of `sums` [N, D], in a fixed order. An index of -1 adds nothing."""
    targets, rows = indices.flatten().clamp(min=0).long(), rows.where(indices[..., None] >= 0, 0).flatten(0, -2)
    # On each kind of device, the other call uses atomic additions.
    if sums.is_cpu:
        sums.index_add_(0, targets, rows)
    else:
        sums.index_put_((targets,), rows, accumulate=True)


def rotated(x: Tensor, positions: Tensor, cos_sin: Tensor, *, inverse: bool = False) -> Tensor:
    """x is [T, H, D]. A negative position leaves its row as it is, and one beyond the table turns it into NaN."""
    rows = cos_sin[positions.clamp(0, len(cos_sin) - 1)].where(positions[:, None] < len(cos_sin), torch.nan)
    cos, sin = rows[:, None].chunk(2, dim=2)
    sin = -sin if inverse else sin
    plain, rotary = x.split([x.shape[2] - cos_sin.shape[1], cos_sin.shape[1]], dim=2)
    a, b = rotary[..., 0::2], rotary[..., 1::2]
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=3).flatten(2)
    return torch.cat([plain, turned.where(positions[:, None, None] >= 0, rotary)], dim=2)
