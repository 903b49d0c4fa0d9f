"""`attn tune` and its file."""

import json
import os
from pathlib import Path
from unittest import mock

import fake_libraries
import pytest
import torch

from attn_backend_select._tuning import tuning_file
from attn_core import BackendWarning, attention, block_sparse_attention, explain
from attn_core._dispatch import choice
from attn_core._dispatch.discovery import registry
from attn_core.plugin import bench

TUNE = "tune", "--batch", 2, "--queries", 40, "--heads", 2, "--head-dim", 64, "--dtype", "fp16"


def selected(queries=40, **options):
    choice.forget_choices()
    x = torch.zeros(2, queries, 2, 64, dtype=torch.float16)
    return explain(attention, x, x, x, **options).selected


@pytest.fixture
def machine(install, pretend, monkeypatch):
    """One where the rules prefer flash-attn-3, and the clock prefers flash-attn-2."""
    pretend("H100", name="H100")
    install("flash-attn", "2.8.3")
    install("flash-attn-3", "3.0.0")
    monkeypatch.setattr(bench, "median_seconds", lambda work, *_, **__: {x: 1.0 + (x != "flash-attn-2") for x in work})


def test_the_winner_serves_like_calls_on_this_gpu_with_these_versions(attn, machine, install, pretend):
    assert selected() == "flash-attn-3"
    attn(*TUNE, "--queries", 200)
    assert [selected(n) for n in (40, 63, 64, 200)] == ["flash-attn-2", "flash-attn-2", "flash-attn-3", "flash-attn-2"]
    assert selected(causal=True) == "flash-attn-3"
    assert json.loads(attn("explain", *TUNE[1:], "--json"))["selected"] == "flash-attn-2"
    pretend("H100", name="H200")
    assert selected() == "flash-attn-3"
    attn(*TUNE)
    attn(*TUNE)
    assert len(tuning_file.read()) == 3
    install("flash-attn-4", "4.0.0")
    assert selected() == "flash-attn-3"


def test_a_wrong_backend_is_not_timed_and_comes_last(attn, machine, install):
    source = "flash_attn_func = flash_attn_varlen_func = lambda q, *_, **__: q"
    install("flash-attn-3", "3.0.0", {"flash_attn_interface.py": source})
    assert "flash-attn-3: wrong result" in attn(*TUNE)
    x = torch.zeros(2, 40, 2, 64, dtype=torch.float16)
    assert explain(attention, x, x, x).candidates[-1].name == "flash-attn-3"


def test_it_runs_on_a_cpu(attn):
    attn(*TUNE, "--layout", "thd", "--keys", 9, "--kv-heads", 1, "--causal", "--training", "--dropout", 0.1)
    (entry,) = tuning_file.read()
    assert (set(entry["seconds"]), entry["wrong"]) == ({"reference", "sdpa-math"}, {})


def test_a_file_of_format_1_is_read():
    content = json.loads((Path(__file__).parents[1] / "tuning-1.json").read_text())
    tuning_file.path().parent.mkdir()
    for versions, wanted in (({}, "reference"), (None, "sdpa-math")):
        call = explain(attention, *torch.zeros(3, 2, 40, 2, 64, dtype=torch.float16)).call
        content["entries"][0]["versions"] = (
            tuning_file._key(call, registry().versions)["versions"] if versions is None else versions
        )
        tuning_file.path().write_text(json.dumps(content))
        assert selected() == wanted


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 2, "entries": 7}', "has format 2, newer than 1"),
        *(
            (content, "is corrupt")
            for content in (b"", b"\xff", b"[]", b'{"format": 1', b'{"format": 1, "entries": [{}]}')
        ),
        (b'{"format": true, "entries": []}', "is corrupt"),
    ],
)
def test_a_file_that_cannot_be_used_is_reported_ignored_and_kept(attn, machine, content, message):
    file = tuning_file.path()
    file.parent.mkdir()
    file.write_bytes(content)
    with pytest.warns(BackendWarning, match=message):
        assert selected() == "flash-attn-3"
    assert message in attn(*TUNE, status=1)
    assert (os.listdir(file.parent), file.read_bytes()) == ([file.name], content)


def test_an_interrupted_write_leaves_the_old_file(attn, machine, monkeypatch):
    attn(*TUNE)
    before = tuning_file.path().read_bytes()

    def fail(_descriptor):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fail)
    assert "disk full" in attn(*TUNE, "--causal", status=1)
    assert tuning_file.path().read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "either --queries"),
        ("--queries 8 --standard", "either --queries"),
        ("--queries 8 --layout paged", "layout is 'paged'"),
        ("--queries 8 --softcap 0", "softcap is 0.0"),
        ("--queries 8 --dtype int8", "dtype is 'int8'"),
    ],
)
def test_bad_input(attn, options, message):
    assert message in attn("tune", *options.split(), status=1)
    assert not tuning_file.path().parent.exists()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("busy")])
def test_a_passing_failure_leaves_a_good_entry(attn, machine, monkeypatch, error):
    attn(*TUNE)
    before = tuning_file.path().read_bytes()
    monkeypatch.setattr(fake_libraries, "_flash_2", mock.Mock(side_effect=error))
    attn(*TUNE, status=1)
    if isinstance(error, torch.OutOfMemoryError):
        attn(*TUNE, "--causal", status=1)
    assert tuning_file.path().read_bytes() == before


BLOCKS = "--op", "block_sparse_attention", "--queries", 200, "--listed", 100, "--heads", 2, "--batch", 1
MLA = "--op", "sparse_mla", "--queries", 3, "--keys", 100, "--listed", 20, "--heads", 2


@pytest.mark.parametrize(
    ("options", "features"),
    [
        ((*BLOCKS, "--kv-heads", 1, "--training", "--lse"), ["gqa", "lse"]),
        (MLA, []),
        ((*MLA, "--fp8-cache", "--extra-listed", 9), ["fp8_cache", "extra_pool"]),
        ((*MLA, "--fp8-cache", "--d-qk", 576), ["fp8_cache"]),
    ],
)
def test_the_sparse_ops(attn, options, features):
    attn("tune", *options)
    (entry,) = tuning_file.read()
    assert (entry["call"]["op"], entry["call"]["features"]) == (options[1], features)
    assert (set(entry["seconds"]), entry["wrong"]) == ({"reference"}, {})


def test_a_sparse_entry_orders_the_backends_for_those_sizes_only(attn):
    def order(listed):
        choice.forget_choices()
        x, indices = torch.zeros(1, 130, 2, 128).bfloat16(), torch.zeros(1, 2, 3, listed, dtype=torch.int32)
        return [each.name for each in explain(block_sparse_attention, x, x, x, indices).candidates]

    attn("tune", *BLOCKS)
    timed = "vsa.cpu" if "vsa.cpu" in order(1) else "reference"
    assert order(2)[0] == timed != order(1)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--op", "topk", "--queries", 8), "op is 'topk'"),
        ((*BLOCKS, "--causal"), "--causal is True"),
        ((*MLA, "--training"), "--training is True"),
        ((*TUNE[1:], "--listed", 8), "--listed is 8"),
        (BLOCKS[:4], "listed is None"),
        ((*MLA, "--extra-listed", 101), "extra_listed is 101"),
        ((*BLOCKS, "--block-size", 100), "block_size is 100"),
    ],
)
def test_an_option_that_does_not_suit_the_op(attn, options, message):
    assert message in " ".join(attn("tune", *options, status=1).split())
    assert not tuning_file.path().exists()
