"""The cache helpers against byte offsets and number formats that are restated here."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_sparse_mla_v4 import allocate_cache, read_cache, write_cache

NEWER = ("v3.2-no-rope", "v4.1", "v4.1-split", "v4.1-fp4", "v4.1-fp4-split")
CHANNELS = {"v4": 512, "v3.2": 576, **dict.fromkeys(NEWER, 512), "index-fp8": 128, "index-mxfp4": 128}
FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def fp4(data):
    codes = [code for byte in data.tolist() for code in (byte & 15, byte >> 4)]
    return torch.tensor([FP4[code & 7] * (-1) ** (code >> 3) for code in codes])


def restated(layout, page, size, i):
    """Row i of a page of `size` rows."""

    def at(offset, count, dtype):
        return page[offset : offset + count * dtype.itemsize].clone().view(dtype).double()

    if layout == "v4":
        scales = (at(576 * size + 8 * i, 7, torch.uint8) - 127).exp2().repeat_interleave(64)
        assert page[576 * size + 8 * i + 7] == 0
        return torch.cat([at(576 * i, 448, torch.float8_e4m3fn) * scales, at(576 * i + 448, 64, torch.bfloat16)])
    if layout == "v3.2":
        scales = at(656 * i + 512, 4, torch.float32).repeat_interleave(128)
        return torch.cat([at(656 * i, 512, torch.float8_e4m3fn) * scales, at(656 * i + 528, 64, torch.bfloat16)])
    if layout == "index-fp8":
        return at(128 * i, 128, torch.float8_e4m3fn) * at(128 * size + 4 * i, 1, torch.float32)
    if layout == "v3.2-no-rope":
        return at(528 * i, 512, torch.float8_e4m3fn) * at(528 * i + 512, 4, torch.float32).repeat_interleave(128)
    if layout in ("v4.1", "v4.1-split"):
        data, scales = (528 * i, 528 * i + 512) if layout == "v4.1" else (512 * i, 512 * size + 16 * i)
        return at(data, 512, torch.float8_e4m3fn) * (at(scales, 16, torch.uint8) - 127).exp2().repeat_interleave(32)
    if layout in ("v4.1-fp4", "v4.1-fp4-split"):
        data, scales = (288 * i, 288 * i + 256) if layout == "v4.1-fp4" else (256 * i, 256 * size + 32 * i)
        return fp4(page[data : data + 256]) * at(scales, 32, torch.float8_e4m3fn).repeat_interleave(16)
    return fp4(page[64 * i : 64 * i + 64]) * (at(64 * size + 4 * i, 4, torch.uint8) - 127).exp2().repeat_interleave(32)


@settings(max_examples=108, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(CHANNELS)), st.sampled_from([1, 2, 53, 64]), st.sampled_from([1e-3, 1, 1e6]))
def test_rows_come_back_within_the_formats_rounding_from_the_documented_bytes(layout, size, gain):
    torch.manual_seed(size)
    cache, slots = allocate_cache(3, size, layout), torch.randperm(3 * size)[:3]
    if layout.startswith("v4.1"):  # its scales have a floor, and those of its FP4 rows are e4m3
        gain = min(max(gain, 0.1), 100)
    rows = torch.randn(3, CHANNELS[layout]) * gain
    write_cache(cache, slots, rows, layout=layout)
    got = read_cache(cache, slots, layout=layout)
    expected = [restated(layout, cache[slot // size].flatten(), size, slot % size) for slot in slots.tolist()]
    assert torch.equal(got.double(), torch.stack(expected))
    assert (got - rows).norm() / rows.norm() < (0.15 if "fp4" in layout else 0.03)


@pytest.mark.parametrize(("size", "stride"), [(2, 1728), (64, 37440), (256, 149760)])
def test_v4_pages_are_padded_as_flashmla_needs(size, stride):
    assert allocate_cache(2, size).stride()[:2] == (stride, 584)


@pytest.mark.parametrize("largest", [448.0, 448.00003, 224.0, 1.0, 3.5 * 2**-9, 1e-4, 0.0, 3e38])
def test_the_scale_is_the_least_power_of_two_that_fits(largest):
    cache, rows = allocate_cache(1, 1), torch.zeros(1, 512)
    rows[0, 5] = -largest
    write_cache(cache, torch.tensor([0]), rows)
    assert cache[0, 0, 0, 576] - 0 == 127 + math.ceil(math.log2(max(-rows[0, 5].item(), 1e-4) / 448))


def test_fp4_ties_go_to_the_even_code():
    cache, rows = allocate_cache(1, 1, "index-mxfp4"), torch.zeros(1, 128)
    rows[0, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, -3.5, 5, 6])
    write_cache(cache, torch.tensor([0]), rows)
    assert read_cache(cache, torch.tensor([0]))[0, :8].tolist() == [0, 1, 1, 2, 2, -4, 4, 6]


@pytest.mark.parametrize("slots", [[-1, 5, 2**40, 0], [-1, 8, -7, 99], [3, -1, -1, 1]])
def test_slots_out_of_range_write_nothing_and_read_zeros(slots):
    torch.manual_seed(0)
    caches, rows, slots = [allocate_cache(4, 2), allocate_cache(4, 2)], torch.randn(12, 512), torch.tensor(slots)
    for cache in caches:
        write_cache(cache, torch.arange(8), rows[4:])
    valid = (slots >= 0) & (slots < 8)
    write_cache(caches[0], slots.view(2, 2), rows[:4].view(2, 2, 512))
    write_cache(caches[1], slots[valid], rows[:4][valid])
    assert torch.equal(*caches)
    assert torch.equal(read_cache(caches[0], slots).any(1), valid)


CACHE, SLOTS = allocate_cache(2, 4), torch.arange(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: allocate_cache(2, 0), "page_size is 0; it takes an int from 1"),
        (
            lambda: allocate_cache(2, 4, "fp8"),
            "layout is 'fp8'; it takes 'v4', 'v3.2', .* 'index-fp8' or 'index-mxfp4'",
        ),
        (lambda: read_cache(CACHE[..., :500], SLOTS), r"it takes \[pages, P, 1, 584, 656, 528, 288, 132 or 68\]"),
        (
            lambda: read_cache(allocate_cache(2, 4, "v4.1"), SLOTS),
            "layout is None, and rows of 528 bytes can have several",
        ),
        (
            lambda: write_cache(allocate_cache(2, 4, "v4.1-fp4"), SLOTS, torch.ones(3, 512)),
            "'v4.1-fp4' or 'v4.1-fp4-split'",
        ),
        (lambda: write_cache(CACHE, SLOTS, torch.ones(3, 512), layout="v4.1"), r"it takes \[pages, P, 1, 528\]"),
        (lambda: read_cache(CACHE[:, ::2], SLOTS), "cache has strides"),
        (lambda: read_cache(CACHE, SLOTS.float()), "slots has dtype float32"),
        (
            lambda: write_cache(CACHE, SLOTS, torch.ones(3, 576)),
            r"rows has shape \(3, 576\), on cpu; it takes \(3, 512\)",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert not CACHE.any()
