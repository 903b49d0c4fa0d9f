"""The Triton kernels in Triton's interpreter, which computes fp16 but not bf16 correctly."""

import time
from dataclasses import replace

import pytest
import rotary_checks
import torch
from cuts import NARROWEST, WIDEST, forcing

from attn_core import KVPool, Signals, sparse_mla
from attn_core._conformance import cases_of, run_case
from attn_core._dispatch.discovery import registry
from attn_sparse_mla_v4._plugin import TRITON, TRITON_LOGITS, TRITON_TRAINING

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = [
    pytest.mark.usefixtures("quick_interpreter"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run these kernels for real"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]

BACKENDS = "attn_sparse_mla_v4._backends"
INTERPRETED = replace(
    TRITON, name="mla.interpreted", supports=replace(TRITON.supports, min_capability=None, dtypes=(torch.float16,))
)
LOGITS = replace(TRITON_LOGITS, name="v4.interpreted", supports=replace(TRITON_LOGITS.supports, min_capability=None))
AT_BOTH_WIDTHS = ("two_pools", "fp8", "q_rope", "many_rows_fused")
CASES = [case for case in cases_of(INTERPRETED) if case.dims["d_qk"] == 512 or case.name in AT_BOTH_WIDTHS]

LOGITS_CASES = ("keys_65", "relative", "narrow_out", "pages_of_32", "pages_out_of_range", "no_context")
CASES += [x for x in cases_of(LOGITS) if x.name.removeprefix("mxfp4_") in LOGITS_CASES and x.dims["index_heads"] == 32]

TRAINING = [
    replace(
        each,
        name="training.interpreted",
        supports=replace(each.supports, min_capability=None, dtypes=(torch.float16,)),
        evidence={},
    )
    for each in TRITON_TRAINING
]
TRAINING_CASES = ("heads_1", "heads_40", "heads_72", "invalid_indices", "no_index", "repeated_indices_deterministic")
TRAINING_CASES += ("ranges", "many_ranges")
CASES += [
    case
    for each in TRAINING
    for case in cases_of(each)
    if case.name in (("two_pools_deterministic", "heads_32") if case.dims.get("d_qk") == 576 else TRAINING_CASES)
]


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setattr(registry(), "implementations", [*registry().implementations, INTERPRETED, LOGITS, *TRAINING])
    monkeypatch.setattr(f"{BACKENDS}.terms.WORKSPACE", 2**17)
    monkeypatch.setattr(f"{BACKENDS}.triton.tuning.capability", lambda device: (8, 0))
    monkeypatch.setattr(f"{BACKENDS}.schedule.multiprocessors", lambda device: 4)
    clock = lambda: tl.full([], time.monotonic_ns(), tl.int64)  # noqa: E731
    monkeypatch.setattr(f"{BACKENDS}.triton.kernels.signals.nanoseconds", clock)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_conformance(case):
    run_case(case, torch.device("cpu"))


@pytest.mark.parametrize(("tiling", "splits"), [(NARROWEST, 1), (NARROWEST, 11), (WIDEST, 1), (WIDEST, 3)])
@pytest.mark.parametrize("name", ["lengths", "two_pools", "fp8_out", "no_index"])
def test_any_cut(name, tiling, splits, monkeypatch):
    monkeypatch.setattr(f"{BACKENDS}.triton.tuning.capability", lambda device: (9, 0))
    with forcing(tiling, splits):
        run_case(next(case for case in CASES if case.name == name), torch.device("cpu"))


def test_a_position_beyond_the_table_gives_nan():
    with forcing(NARROWEST, 2):
        rotary_checks.check_sparse_mla("mla.interpreted", "cpu", torch.float16)


def test_a_flag_that_never_comes():
    q_ready, status, o_ready = (torch.tensor(x).int() for x in ([1, 0, 1], [0], [0] * 6))
    signals, q = Signals(q_ready=q_ready, status=status, o_ready=o_ready, timeout=0.05), torch.ones(3, 8, 512).half()
    sparse_mla(q, KVPool(q[0], torch.zeros(3, 1).int()), signals=signals, backend="mla.interpreted")
    with pytest.raises(TimeoutError, match=r"q_ready\[1\]"):
        signals.check()
    assert not o_ready.any()


def test_e4m3_conversions_agree_with_pytorch_on_every_code_and_every_tie():
    from attn_sparse_mla_v4._backends.triton.kernels import numbers

    @triton.jit
    def convert(codes, values, encode: tl.constexpr, decode: tl.constexpr):
        at = tl.arange(0, 1024)
        tl.store(codes + at, encode(tl.load(values + at)))
        tl.store(values + at, decode(at.to(tl.uint8), False))

    table = torch.arange(1024).byte().view(torch.float8_e4m3fn).float()
    ties = (table[:126] + table[1:127]) / 2
    values = torch.cat([table[:127], ties, ties.nextafter(table[:126]), ties.nextafter(table[1:127]), table[:7]])
    values, codes = torch.cat([values, -values]), torch.zeros(1024, dtype=torch.uint8)
    expected = values.to(torch.float8_e4m3fn).view(torch.uint8)
    convert[(1,)](codes, values, numbers.to_e4m3, numbers.from_e4m3)
    assert torch.equal(codes, expected)
    torch.testing.assert_close(values, table, rtol=0, atol=0, equal_nan=True)
