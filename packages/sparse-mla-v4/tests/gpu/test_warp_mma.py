"""The kernels for 8.x and 12.x: on such a GPU, or on Hopper as each target's source."""

import contextlib
from dataclasses import replace
from pathlib import Path

import pytest
import rotary_checks
import torch
from cuts import NARROWEST, WIDEST, forcing
from emulated import WARP_MMA, serving
from sanitizer import sanitize

from attn_core import KVPool, sparse_mla
from attn_core._conformance import Declined, cases_of, run_case
from attn_core.plugin.bench import relative_error
from attn_sparse_mla_v4 import IndexKeys, V4Attention, V4Config, V4State, allocate_cache, index_logits, read_cache
from attn_sparse_mla_v4._bench.layer_workload import _Recorder
from attn_sparse_mla_v4._layer.checkpoint import random_checkpoint
from attn_sparse_mla_v4._plugin import PLUGIN, SM80

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
STAGES = [case for each in PLUGIN.implementations if each.name in ("v4.sm80", "v4.cuda") for case in cases_of(each)]


@pytest.fixture(params=list(WARP_MMA))
def target(request):
    if torch.cuda.get_device_capability() != (9, 0) and request.param != "sm86":
        pytest.skip("this GPU runs its own image")
    with serving("mla.sm80", None, target=request.param, verified=True):
        yield request.param


@pytest.mark.parametrize("cut", [None, (NARROWEST, 1), (1, 2), (WIDEST, 1), (WIDEST, 11)], ids=str)
@pytest.mark.parametrize("case", [case for case in cases_of(SM80) if "signals" not in case.name], ids=str)
def test_attention(target, case, cut):
    with forcing(*cut) if cut else contextlib.nullcontext():
        run_case(case, GPU)


@pytest.mark.parametrize("case", STAGES, ids=str)
def test_stages(target, case):
    try:
        run_case(case, GPU)
    except Declined as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize(("tiling", "splits"), [(NARROWEST, 2), (WIDEST, 1)])
def test_a_position_beyond_the_table_gives_nan(target, tiling, splits):
    with forcing(tiling, splits):
        rotary_checks.check_sparse_mla("mla.sm80", "cuda", heads=64)


def test_every_code_is_widened_exactly(target):
    """Each query has one row, which is then its output."""
    cache, slots = allocate_cache(4, 64, "v4.1", device=GPU), torch.arange(256, device=GPU)
    cache[..., :512], cache[..., 512:] = slots.view(4, 64, 1, 1), 125
    rows = read_cache(cache, slots, layout="v4.1")
    out = sparse_mla(
        rows.new_zeros(256, 64, 512), KVPool(cache, slots.int()[:, None], layout="v4.1"), backend="mla.sm80"
    )
    torch.testing.assert_close(out[:, 0], rows, rtol=0, atol=0, equal_nan=True)

    codes = slots.byte()[:, None].repeat(1, 128).view(torch.float8_e4m3fn)
    q, ones = torch.ones(1, 32, 128, device=GPU), torch.ones(256, device=GPU)
    q[:, 16:] = -1
    logits = index_logits(q.to(codes.dtype), IndexKeys(codes, ones), ones[None, :32], backend="v4.sm80")
    torch.testing.assert_close(logits[0], codes[:, 0].float().abs() * 16 * 128, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("ratio", [4, 128], ids=["csa", "hca"])
def test_the_default_layer_needs_no_reference(target, ratio):
    config = replace(V4Config.flash(), ratios=(ratio,), index_topk=64)
    checkpoint, text = random_checkpoint(config, 0, GPU), torch.randn(384, config.hidden_size, device=GPU).bfloat16()

    def run(layer):
        state = V4State(config, sequences=1, pages=2, max_length=512, max_batch=512, device=GPU)
        layer.load_checkpoint(checkpoint)
        for x in text.split([250, 133, 1]):
            state.advance({0: len(x)})
            yield layer(x, state)

    with _Recorder() as recorder:
        outs = list(run(V4Attention(config, 0).to(GPU)))
    served = {call.func.name() for call in recorder.calls}
    assert not any("reference" in name or "triton" in name for name in served)
    assert ("aten::_scaled_mm" in served) == (WARP_MMA[target] >= (8, 9))
    # Up to 256 tokens every entry is selected. Later, rounding changes a few choices.
    errors = [
        relative_error(*pair) for pair in zip(outs, run(V4Attention(config, 0, fp8=False, device=GPU)), strict=True)
    ]
    assert errors[0] < 0.08, errors
    assert max(errors) < 0.2, errors


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize(("backend", "cut"), [("mla.sm80", "chosen"), ("mla.sm80", "widest"), ("v4.sm80", "chosen")])
def test_under_compute_sanitizer(target, backend, cut, tool):
    sanitize(
        tool, "sparse_mla_|index_logits", Path(__file__).parents[1] / "launch_scenarios.py", f"{backend}@{target}", cut
    )
