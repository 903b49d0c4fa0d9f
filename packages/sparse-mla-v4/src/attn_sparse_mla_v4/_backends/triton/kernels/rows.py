"""Reads rows of a cache in any layout, and widens them."""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_sparse_mla_v4._backends.triton.kernels.numbers import from_bf16, from_e2m1, from_e4m3, scale_of, through_bf16
from attn_sparse_mla_v4._backends.triton.kernels.panels import Panels, joined


@triton.jit
def _load_bytes(page: Ptr, row: Int, page_rows: Int, valid: Int, DIM: tl.constexpr, LAYOUT: tl.constexpr) -> Panels:
    IS_FP4: tl.constexpr = LAYOUT == "v4.1-fp4" or LAYOUT == "v4.1-fp4-split"
    IS_SPLIT: tl.constexpr = LAYOUT == "v4" or LAYOUT == "v4.1-split" or LAYOUT == "v4.1-fp4-split"
    HAS_ROTARY: tl.constexpr = LAYOUT == "v4" or DIM > 512
    DATA: tl.constexpr = 576 if LAYOUT == "v4" else 256 if IS_FP4 else 512
    SCALES: tl.constexpr = 8 if LAYOUT == "v4" else 32 if IS_FP4 else 16
    source = page + row * (DATA if IS_SPLIT else DATA + SCALES + 128 * HAS_ROTARY)
    scales = page + page_rows.to(tl.int64) * DATA + row * SCALES if IS_SPLIT else source + DATA

    # Eight channels a thread, as in the bf16 panel, so that all can be joined in registers.
    channel = tl.arange(0, 64)[None, :]
    stored: Panels = ()
    for panel in tl.static_range(DIM // 64 - HAS_ROTARY):
        if IS_FP4:
            stored += (tl.load(tl.max_contiguous(source + tl.arange(0, 32)[None, :] + 32 * panel, [1, 4]), valid, 0),)
        else:
            stored += (tl.load(tl.max_contiguous(source + channel + 64 * panel, [1, 8]), valid, 0),)
    if HAS_ROTARY:
        stored += (tl.load((source + (448 if DIM == 512 else 528)).to(tl.pointer_type(tl.uint16)) + channel, valid, 0),)

    if LAYOUT == "v4":
        stored += (tl.load(scales.to(tl.pointer_type(tl.int64)), valid, 0),)
    else:
        for word in tl.static_range(SCALES // 4):
            stored += (tl.load(scales.to(tl.pointer_type(tl.int32)) + word, valid, 0),)
    return stored


@triton.jit
def load_rows(
    cache: Ptr,
    page_stride: Int,
    row_stride: Int,
    page_rows: Int,
    slots: Int,
    slot: Int,
    DIM: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> Panels:
    """Each panel as it is stored, and then any words of scales. Rows that are not valid are zeros, and are not read."""
    slot, page_rows = slot[:, None], tl.cast(page_rows, tl.uint32)
    valid, channel = slot < slots, tl.arange(0, 64)[None, :]
    page, row = cache + (slot // page_rows).to(tl.int64) * page_stride, (slot % page_rows).to(tl.int64)
    stored: Panels = ()
    if LAYOUT == "":
        for panel in tl.static_range(DIM // 64):
            stored += (tl.load(page + row * row_stride + channel + 64 * panel, valid, 0.0, cache_modifier=".cg"),)
    else:
        stored = _load_bytes(page, row, page_rows, valid, DIM, LAYOUT)
    return stored


@triton.jit
def _panel(
    stored: Panels,
    PANEL: tl.constexpr,
    DIM: tl.constexpr,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> Float:
    x, channel = stored[PANEL], tl.arange(0, 64)[None, :]
    if LAYOUT == "":
        pass
    elif x.dtype == tl.uint16:
        x = from_bf16(x, DTYPE)
    elif x.shape[1] == 32:
        scales = from_e4m3((stored[8 + PANEL] >> channel // 16 * 8).to(tl.uint8), HAS_FP8)
        x = (from_e2m1(x) * scales).to(DTYPE)
    elif LAYOUT == "v4":
        x = (from_e4m3(x, HAS_FP8) * scale_of(stored[8] >> 8 * PANEL & 255)).to(DTYPE)
    elif LAYOUT == "v4.1" or LAYOUT == "v4.1-split":
        exponents = stored[8 + PANEL // 2] >> PANEL % 2 * 16 + channel // 32 * 8 & 255
        x = (from_e4m3(x, HAS_FP8) * scale_of(exponents)).to(DTYPE)
    else:
        x = through_bf16(from_e4m3(x, HAS_FP8) * stored[DIM // 64 + PANEL // 2].to(tl.float32, bitcast=True), DTYPE)
    return x


@triton.jit
def widened(
    stored: Panels,
    PART: tl.constexpr,
    DIM: tl.constexpr,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> Float:
    """A half of the first 512 channels, or the ninth panel."""
    panels: Panels = ()
    for panel in tl.static_range(4 * PART, min(4 * PART + 4, DIM // 64)):
        panels += (_panel(stored, panel, DIM, LAYOUT, DTYPE, HAS_FP8),)
    return joined(panels) if PART < 2 else panels[0]
