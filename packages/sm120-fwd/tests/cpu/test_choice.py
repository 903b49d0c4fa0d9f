"""Which calls the backends take, and how those are cut."""

import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_core._dispatch.declarations import Call
from attn_core._dispatch.devices import describe
from attn_core._dispatch.images import Image
from attn_core._dispatch.resolution import explain_call
from attn_sm120_fwd._backends.mma import tiling


def explained(gpu, *features, needs_grad=False):
    return explain_call(
        Call("attention", describe(gpu), torch.bfloat16, (("head_dim", 128),), features, needs_grad), None
    )


@pytest.mark.parametrize("minor", [0, 1])
def test_both_chips_resolve_and_run_an_image_of_the_first(minor):
    assert explained(f"12.{minor}", "structured_mask", "sink").selected == "sm120.mma"
    assert explained(f"12.{minor}", "score_mod").selected in ("sm120.flex", "flex")  # the same code
    assert Image("attn_sm120_fwd", "sm_120", False, Path(), "", 13).runs_on((12, minor))


def test_gradients_and_dropout_are_declined_with_that_reason():
    assert re.search(r"sm120.mma +gradients are needed", str(training := explained("12.0", needs_grad=True)))
    assert re.search(r"sm120.mma +does not implement dropout", str(dropping := explained("12.0", "dropout")))
    assert not training.selected.startswith("sm120")
    assert not dropping.selected.startswith("sm120")


def test_the_tilings_are_the_kernels():
    source = (Path(__file__).parents[2] / "csrc/attention/sm80/tiling.cuh").read_text()
    shapes = [[int(x) for x in each.split(",")] for each in re.findall(r"Shape<([\d,\s]+)>", source)]
    assert [(dim, 16 * warps * tiles, keys) for dim, warps, tiles, keys, *_ in shapes] == [
        x[:3] for x in tiling.TILINGS
    ]


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from([48, 170]),
    st.integers(1, 9),
    st.integers(1, 9000),
    st.sampled_from([1, 3, 8]),
    st.integers(1, 32),
    st.integers(1, 10**5),
)
def test_a_cut_covers_the_call_and_fits_sm120(sms, batch, queries, group, eighths, keys):
    cut = tiling.cut(tiling.Machine(sms, 100 * 1024), (batch, queries, 2 * group, 8 * eighths), group, group, keys, 0)
    shape = tiling.TILINGS[cut.tiling]
    assert shape.dim >= 8 * eighths
    assert shape.shared_bytes <= (100 if shape.rows == 64 else 50) * 1024
    assert (cut.tiles - 1) * shape.rows < queries * group <= cut.tiles * shape.rows
    assert cut.splits == 1 or 2 * batch * cut.tiles * cut.splits <= 4 * sms


def test_the_demo(attn, tmp_path):
    assert "2 empty, 3 partial, 3 full" in attn("demo", "masks", "--tokens", 256, "--mask", "prefix")
    assert (tmp_path / "attn-results/masks.png").stat().st_size
    assert "it takes documents, prefix, hstu or step" in attn("demo", "masks", "--mask", "other", status=1)
