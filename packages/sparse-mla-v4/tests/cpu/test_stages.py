"""The stages' references against formulas that are restated here in fp64. test_gpu_conformance.py has their kernels."""

import math
from dataclasses import replace

import pytest
import rotary_checks
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attn_sparse_mla_v4 as v4
from attn_core import Fp8Output, KVPool, Signals, sparse_mla

TABLE = v4.Rope(10000.0).cos_sin(300, 64)
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(128)] for i in range(128)]).double() / 128**0.5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def turned(x, positions, direction=1):
    """As complex numbers."""
    angles = direction * positions.view(-1, *[1] * (x.ndim - 1)) * 10000.0 ** -(torch.arange(32).double() / 32)
    pairs = torch.view_as_complex(x[..., -64:].double().unflatten(-1, (32, 2)).contiguous()) * (1j * angles).exp()
    return torch.cat([x[..., :-64].double(), torch.view_as_real(pairs).flatten(-2)], -1)


def normalised(x, gain, eps=1e-6):
    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], gain.double(), eps)


def meaning(values, words):
    """Of e4m3 codes with a scale for 128, or of MXFP4."""
    scales = (
        words.flatten()
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
        .view(*words.shape[:-1], -1)
        .double()
        - 127
    ).exp2()
    if values.dtype == torch.uint8:
        return FP4[torch.stack([values & 15, values >> 4], -1).flatten(-2).long()] * scales.repeat_interleave(32, -1)
    return values.double() * scales.repeat_interleave(128, -1)[..., : values.shape[-1]]


def assert_near(got, expected, limit):
    assert ((got - expected).norm(dim=-1) <= limit * expected.norm(dim=-1)).all()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 6), st.integers(1, 9), st.integers(-40, 40))
def test_quantize_takes_the_least_scale_and_the_nearest_code(rows, blocks, exponent):
    x = torch.randn(rows, blocks * 128, generator=torch.Generator().manual_seed(rows)) * 2.0**exponent
    out = v4.quantize(x)
    assert out.scales.stride(0) == 1
    assert out.scales.shape[1] == 1 or out.scales.stride(1) == math.ceil(rows / 4) * 4
    scales = (x.double().view(rows, -1, 128).abs().amax(2, keepdim=True).clamp(min=1e-10) / 448).log2().ceil().exp2()
    nearest = (x.view(rows, -1, 128) / scales).to(torch.float8_e4m3fn).double() * scales
    assert torch.equal(meaning(out.values, out.scales), nearest.flatten(1))


def test_quantize_normalises_or_rotates_back():
    x, gain, positions = torch.randn(5, 2, 1024), torch.rand(1024), torch.arange(5) * 50
    rows = torch.empty_like(x)
    v4.quantize(x, gain=gain, eps=0.5, unquantized=rows)
    assert_near(rows, normalised(x, gain, 0.5), 1e-6)
    v4.quantize(x, positions=positions, cos_sin=TABLE, unquantized=rows)
    assert_near(rows, turned(x.view(5, 4, 512), positions, -1).view(x.shape), 1e-5)


def test_quantize_gives_the_bytes_of_attentions_fused_output():
    q, kv, positions = (
        torch.randn(5, 4, 512),
        KVPool(torch.randn(9, 512), torch.randint(9, (5, 3)).int()),
        torch.arange(5),
    )
    fused = Fp8Output.allocate(q, 2, positions, TABLE, keep_out=True)
    alone = v4.quantize(sparse_mla(q, kv, fp8_out=fused).view(5, 2, 1024), positions=positions, cos_sin=TABLE)
    for a, b in ((alone.values.view(torch.uint8), fused.values.view(torch.uint8)), (alone.scales, fused.scales)):
        assert torch.equal(a, b)
        assert a.stride() == b.stride()


@pytest.mark.parametrize("layout", ["v4", "index-fp8", "index-mxfp4"])
def test_rows_go_into_a_cache_after_their_steps_and_come_back(layout):
    channels, positions, slots = 512 if layout == "v4" else 128, torch.tensor([0, 7, 299]), torch.tensor([5, -1, 2])
    rows, gain, plain = torch.randn(3, channels), torch.rand(channels), torch.zeros(2, 3, 1, channels)
    ours, expected = v4.allocate_cache(2, 3, layout), v4.allocate_cache(2, 3, layout)
    for cache in (plain, ours):
        v4.insert_rows(cache, slots, rows, gain=gain, positions=positions, cos_sin=TABLE, hadamard=channels == 128)
    exact = turned(normalised(rows, gain), positions)[::2]
    assert_near(plain.view(6, -1)[[5, 2]], exact @ HADAMARD if channels == 128 else exact, 1e-5)
    v4.write_cache(expected, slots[::2], plain.view(6, -1)[[5, 2]].bfloat16())
    assert torch.equal(ours, expected)
    assert torch.equal(back := v4.gather_rows(ours, slots), v4.read_cache(ours, slots))
    if channels == 128:
        keys = v4.gather_index_keys(ours, slots)
        is_fp8 = layout == "index-fp8"
        got = keys.codes.double() * keys.scales[:, None] if is_fp8 else meaning(keys.codes, keys.scales[:, None])
        assert torch.equal(got, back.double())


@pytest.mark.parametrize("hadamard", [False, True])
@pytest.mark.parametrize(("mxfp4", "limit"), [(False, 1e-3), (True, 0.02)])
def test_quantised_queries_and_keys_give_the_indexers_scores(mxfp4, limit, hadamard):
    """Within DeepGEMM's cosine distances."""
    q, weights, keys = torch.randn(6, 64, 128) * 5, torch.randn(6, 64), torch.randn(200, 128)
    positions, slots = torch.arange(6) * 40, torch.arange(200)
    cache = v4.allocate_cache(4, 64, "index-mxfp4" if mxfp4 else "index-fp8")
    v4.insert_rows(cache, slots, keys, positions=slots, cos_sin=TABLE, hadamard=hadamard)
    codes, scaled, scales = v4.index_queries(
        q, weights, positions=positions, cos_sin=TABLE, mxfp4=mxfp4, hadamard=hadamard
    )
    got = v4.index_logits(codes, v4.gather_index_keys(cache, slots), scaled, q_scales=scales)
    exact = ((turned(q, positions) @ turned(keys, slots).T).relu() * weights[..., None]).sum(1) / (64 * 128) ** 0.5
    assert (got - exact).square().sum() < limit * (got**2 + exact**2).sum()


def compressor_of(ratio, width=128, **changes):
    fields = {
        "ape": torch.randn(ratio, width),
        "gain": torch.rand(128),
        "state": torch.full((40, 8, 2 * width), torch.nan),
        "block_table": torch.randperm(40).int()[None],
        "cache": torch.zeros(70, 1, 1, 128),
    }
    return v4.Compressor(**{**fields, **changes})


@pytest.mark.parametrize("from_the_state", [False, True])
@pytest.mark.parametrize(("ratio", "width"), [(4, 256), (128, 128)])
def test_entries_are_softmax_means_of_their_members(ratio, width, from_the_state):
    compressor, (values, gates) = compressor_of(ratio, width), torch.randn(2, 270, width)
    for at in torch.arange(270).split([3, 130, 1, 136]):
        rows, slots = (values[at], gates[at]), compressor.block_table[0, at // 8] * 8 + at % 8
        if from_the_state:
            v4.save_state(compressor, *rows, positions=at, slots=slots)
        v4.compress(
            compressor,
            *() if from_the_state else rows,
            positions=at,
            sequences=at * 0,
            slots=at // ratio,
            cos_sin=TABLE,
        )
        v4.save_state(compressor, *rows, positions=at, slots=slots)

    gates = gates + compressor.ape[torch.arange(270) % ratio]
    for entry in range(270 // ratio):
        own, earlier = slice(entry * ratio, (entry + 1) * ratio), slice(max(entry - 1, 0) * ratio, entry * ratio)
        v, z = (x[own] if ratio == 128 else torch.cat([x[earlier, :128], x[own, 128:]]) for x in (values, gates))
        exact = normalised((v * z.double().softmax(0)).sum(0, keepdim=True), compressor.gain)
        assert_near(compressor.cache[entry, 0], turned(exact, torch.tensor([entry * ratio])), 1e-5)
    assert not compressor.cache[270 // ratio :].any()


def test_indices():
    table, selection = ints([7, 3], [5, -1]), ints([0, 3, 4, -1], [1, 2, 0, 9])
    assert v4.entry_slots(selection, table, sequences=ints(0, 1), page_size=2).tolist() == [
        [14, 7, -1, -1],
        [11, -1, 10, -1],
    ]
    indices, lengths = v4.combine_indices(
        selection,
        counts=ints(2, 9),
        entry_starts=ints(0, 100),
        key_rows=ints(201, 300),
        positions=torch.tensor([1, 50]),
        window=3,
    )
    assert indices.tolist() == [[0, 3, 200, 201, -1, -1, -1], [101, 102, 100, 109, 298, 299, 300]]
    assert lengths.tolist() == [4, 7]


@pytest.mark.parametrize("form", ["by_block", "by_row", "mxfp4"])
def test_a_grouped_product_with_each_form_of_weight(form):
    x, codes = v4.quantize(torch.randn(5, 2, 640)), torch.randn(512, 640).to(torch.float8_e4m3fn)
    if form == "by_block":
        weight = v4.Quantized(codes, torch.rand(4, 5))
        exact = codes.double() * torch.kron(weight.scales, torch.ones(128, 128))
    else:
        words = torch.randint(120, 130, (512, 20 if form == "mxfp4" else 8)).byte().view(torch.int32)
        weight = v4.Quantized(torch.randint(256, (512, 320)).byte() if form == "mxfp4" else codes, words)
        exact = meaning(weight.values, words)
    signals = Signals(q_ready=ints(0, 0, 0, 0), rows_per_flag=2)
    got = v4.fp8_linear(x, weight, out=torch.empty(5, 2, 256), signals=signals)
    assert_near(got, torch.einsum("tgk,gnk->tgn", meaning(x.values, x.scales), exact.view(2, 256, 640)), 1e-5)
    assert signals.q_ready.tolist() == [1, 1, 1, 0]


def weight_of(rows, columns):
    return v4.Quantized(torch.ones(rows, columns).to(torch.float8_e4m3fn), torch.ones(rows // 128, columns // 128))


def test_no_tokens():
    none, rows = torch.zeros(0, dtype=torch.int64), torch.zeros(0, 128)
    rotation, gains = {"positions": none, "cos_sin": TABLE}, {"q_gain": torch.ones(128), "kv_gain": torch.ones(128)}
    assert v4.fp8_linear(v4.quantize(rows), weight_of(256, 128)).shape == (0, 256)
    assert v4.frontend(rows, weight_of(256, 128), weight_of(384, 128), **gains, **rotation)[2].shape == (0, 384)
    assert v4.index_queries(torch.zeros(0, 4, 128), torch.zeros(0, 4))[0].shape == (0, 4, 128)
    assert v4.gather_rows(CACHE, none).shape == (0, 512)
    v4.compress(compressor := compressor_of(128), rows, rows, **rotation, sequences=none, slots=none)
    assert not compressor.cache.any()


CACHE, AT, ROWS, KEYS = v4.allocate_cache(2, 4), torch.arange(3), torch.ones(3, 512), torch.ones(3, 128)
STEP = {"positions": AT, "sequences": AT, "slots": AT, "cos_sin": TABLE}
STEM = {"q_gain": torch.ones(128), "kv_gain": torch.ones(128), "positions": AT, "cos_sin": TABLE}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: v4.quantize(torch.ones(3, 100)), r"x has shape \(3, 100\); its last axis must be a positive multiple"),
        (lambda: v4.quantize(torch.ones(128)), r"x has shape \(128,\); it takes \[T, K\] or \[T, G, K\]"),
        (
            lambda: v4.quantize(KEYS, positions=AT, cos_sin=TABLE),
            "with positions its last axis must be a multiple of 512",
        ),
        (lambda: v4.quantize(ROWS, positions=AT), "cos_sin is None; the two go together"),
        (lambda: v4.quantize(ROWS, unquantized=ROWS), "unquantized overlaps x in memory"),
        (lambda: v4.quantize(ROWS, out=ROWS), "out has type Tensor; it takes an attn_sparse_mla_v4.Quantized"),
        (lambda: v4.quantize(ROWS, eps=-1), "eps is -1"),
        (lambda: v4.insert_rows(CACHE, AT, KEYS), r"rows has shape \(3, 128\); it takes \[T, 512\]"),
        (lambda: v4.insert_rows(CACHE, AT[:2], ROWS), r"slots has shape \(2,\); it takes \[3\]"),
        (lambda: v4.insert_rows(CACHE, AT, ROWS, hadamard=True), "hadamard is True, which takes rows of 128 channels"),
        (lambda: v4.insert_rows(CACHE, AT, ROWS, gain=ROWS[0].half()), "gain has dtype float16; it takes float32"),
        (
            lambda: v4.insert_rows(v4.allocate_cache(1, 1, "v3.2"), AT, ROWS),
            r"it takes \[pages, P, 1, 584, 528, 288, 132 or 68\]",
        ),
        (lambda: v4.gather_rows(CACHE, AT, out=ROWS), "out has dtype float32; it takes bfloat16"),
        (lambda: v4.gather_index_keys(CACHE, AT), r"it takes \[pages, P, 1, 132 or 68\]"),
        (lambda: v4.index_queries(KEYS[None], KEYS), r"weights has shape \(3, 128\); it takes \[1, 3\]"),
        (
            lambda: v4.index_queries(KEYS[None], torch.ones(1, 3), out=KEYS),
            "out has type Tensor; it takes a tuple of 3",
        ),
        (lambda: v4.compress(compressor_of(4), KEYS, **STEP), "gates is None; values and gates go together"),
        (lambda: v4.compress(compressor_of(4), **{**STEP, "cos_sin": None}), "cos_sin is None"),
        (lambda: v4.compress(compressor_of(4, 64), **STEP), r"it takes \[ratio, 128\] or \[ratio, 256\]"),
        (lambda: v4.compress(replace(compressor_of(4), state=torch.ones(0, 8, 256)), **STEP), "at least one element"),
        (lambda: v4.save_state(None, KEYS, KEYS, positions=AT, slots=AT), "compressor has type NoneType"),
        (lambda: v4.entry_slots(ints([1]), ints([1]), sequences=AT[:1], page_size=0), "page_size is 0"),
        (
            lambda: v4.fp8_linear(v4.quantize(ROWS), weight_of(128, 128)),
            r"weight.values has shape \(128, 128\); it takes \[N, 512\]",
        ),
        (lambda: v4.fp8_linear(v4.quantize(KEYS[None]), weight_of(256, 128)), "a multiple of 128 for each of 3 groups"),
        (lambda: v4.fp8_linear(v4.quantize(KEYS), weight_of(128, 128), signals=Signals(q_ready=ints(0))), "at least 3"),
        (lambda: v4.frontend(KEYS, weight_of(384, 128), weight_of(128, 128), **STEM), r"kv_gain has shape \(128,\)"),
        (
            lambda: v4.root_fusion(
                KEYS, weight_of(256, 128), KEYS, compressor_of(4), **STEM, sequences=AT, entry_slots=AT, state_slots=AT
            ),
            "index_weight has 3 rows; it takes a multiple of 8 from 256",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not CACHE.any()


def test_a_position_beyond_the_table_gives_nan():
    rotary_checks.check_sparse_mla("reference", "cpu")
    rotary_checks.check_stages("reference", "cpu")
