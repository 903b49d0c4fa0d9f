"""Whatever a sequence goes through, its output is that of one plain prefill. test_transformers.py checks that one."""

import copy
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_sparse_mla_v4 import Rope, V4Config, V4State
from attn_sparse_mla_v4._layer.snapshot import load_sequence, restore, save_sequence, snapshot
from attn_sparse_mla_v4._layer.steps import Step
from attn_sparse_mla_v4.integrations._v4 import _weights

pytest.importorskip("transformers")
from v4_models import REAL_HEADS, config_of, small_model

TOKENS = 300


class Layers:
    """A sliding, a CSA and an HCA layer side by side, and two texts."""

    def __init__(self, quantize=False, **changes):
        model = small_model(**changes)
        modules = [layer.self_attn for layer in model.model.layers]
        self.config, self.quantize = config_of(model), quantize
        self.weights = [_weights(*each, "cpu") for each in zip(modules, self.config.ratios, strict=True)]
        self.texts = torch.randn(2, TOKENS, 64)
        self.texts[1, :130] = self.texts[0, :130]
        self.expected = [self.feed(self.state(), {0: text}) for text in self.texts]

    def state(self, **changes):
        sizes = {"sequences": 3, "pages": 5, "max_length": TOKENS, "max_batch": 2 * TOKENS, "drafts": 3}
        return V4State(self.config, **{**sizes, **changes}, quantize=self.quantize, dtype=torch.float32)

    @torch.no_grad()
    def run(self, state, x):
        return torch.stack([Step(state, layer, weights).run(x) for layer, weights in enumerate(self.weights)], 1)

    def feed(self, state, chunks):
        state.advance({sequence: len(x) for sequence, x in chunks.items()})
        return self.run(state, torch.cat(list(chunks.values())))

    def check(self, state, *parts):
        """Each part is a sequence, its text and a number of further tokens."""
        spans = [
            (sequence, text, slice(state.lengths[sequence], state.lengths[sequence] + n)) for sequence, text, n in parts
        ]
        got = self.feed(state, {sequence: self.texts[text, span] for sequence, text, span in spans})
        expected = torch.cat([self.expected[text][span] for _, text, span in spans])
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def layers():
    return Layers()


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.tuples(*[st.sampled_from([1, 1, 2, 3, 4, 9, 60, 127])] * 2), min_size=4, max_size=12))
def test_the_result_does_not_depend_on_where_chunks_are_cut(layers, steps):
    state = layers.state()
    for counts in steps:
        parts = [(2 - 2 * text, text, n) for text, n in enumerate(counts) if state.lengths[2 - 2 * text] + n <= TOKENS]
        if parts:
            layers.check(state, *parts)


@pytest.mark.parametrize("length", [1, 125, 127, 128, 254, 256])
def test_rejected_drafts_leave_no_trace(layers, length):
    state = layers.state()
    layers.check(state, (0, 0, length))
    for kept in (0, 1, 2, 0):
        start = state.lengths[0]
        layers.feed(
            state, {0: torch.cat([layers.texts[0, start : start + kept], torch.full((3 - kept, 64), torch.nan)])}
        )
        state.roll_back(0, start + kept)
    layers.check(state, (0, 0, TOKENS - state.lengths[0]))


def test_a_shared_prefix_brings_its_window_and_is_not_disturbed(layers):
    state = layers.state()
    layers.feed(state, {1: torch.full((50, 64), torch.nan)})
    layers.check(state, (0, 0, 130))
    state.fork(0, 1)
    state.fork(0, 2)
    layers.check(state, (1, 1, 100), (0, 0, 100))
    layers.check(state, (2, 1, 1), (0, 0, 70), (1, 1, 70))


def test_released_pages_serve_again(layers):
    state = layers.state(pages=2)
    for text in (0, 1):
        layers.check(state, (text, text, TOKENS))
        state.roll_back(text, 0)


@pytest.mark.parametrize("length", [0, 3, 131, 256])
def test_a_snapshot_continues_in_a_state_of_other_sizes(layers, length):
    state, other = layers.state(), layers.state(drafts=0, sequences=2)
    if length:
        layers.check(state, (2, 0, length))
    restore(other, 1, length, snapshot(state, 2))
    layers.check(other, (1, 0, TOKENS - length))


def test_a_decode_batch_serves_later_steps_as_a_graph_would_use_it(layers):
    state = layers.state()
    layers.check(state, (0, 0, 120), (1, 1, 250))
    first = None
    for step in range(12):
        state.advance({0: 1, 1: 1})
        state._current().plan = first = first or state._current().plan
        at = [0, 1], [120 + step, 250 + step]
        torch.testing.assert_close(
            layers.run(state, layers.texts[at]), torch.stack(layers.expected)[at], rtol=0, atol=1e-4
        )


def test_quantised_state_survives_a_fork_and_a_snapshot_and_selects_nearly_the_same():
    layers = Layers(quantize=True, **REAL_HEADS, index_topk=30)
    state, other = layers.state(), layers.state()
    layers.feed(state, {0: layers.texts[0, :201]})
    state.fork(0, 1)
    restore(other, 2, 201, snapshot(state, 0))
    first, *others = (layers.feed(each, {n: layers.texts[0, 201:]}) for each, n in ((state, 1), (state, 0), (other, 2)))
    assert all(torch.equal(first, result) for result in others)
    exact = Layers(**REAL_HEADS, index_topk=30).expected[0][201:]
    assert ((first - exact).norm(dim=2) / exact.norm(dim=2)).median(0).values.max() < 0.1


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda state: state.advance({2: 1, 1: 1}), "the page pool is full: 2 more pages are needed, and 1 are free"),
        (lambda state: state.advance({2: 1, 0: 41}), "sequence 0 would have 301 tokens; the rope table ends at"),
        (lambda state: state.advance({0: 1, 3: 1}), "a sequence of chunks is 3; it takes 0 to 2"),
        (lambda state: state.advance({0: 0}), r"chunks\[0\] is 0"),
        (lambda state: state.advance({}), "chunks has 0 tokens"),
        (lambda state: state.roll_back(0, 256), "length is 256; sequence 0 takes 0, or 257 to 260"),
        (lambda state: state.fork(0, -1), "target is -1"),
    ],
)
def test_bad_input_changes_nothing(layers, act, message):
    state = layers.state(pages=3)
    layers.check(state, (0, 0, 260))
    state.fork(0, 1)

    def bookkeeping():
        lists = [x for x in vars(state._pages).values() if isinstance(x, list)]
        return copy.deepcopy([*lists, state._floors, state._missed_by])

    before = bookkeeping()
    with pytest.raises(ValueError, match=message):
        act(state)
    assert bookkeeping() == before
    layers.check(state, (1, 0, 40))


def test_a_saved_sequence_continues(layers, tmp_path):
    state, other = layers.state(), layers.state(drafts=0)
    layers.check(state, (0, 0, 131))
    save_sequence(state, 0, tmp_path / "one", model="small")
    load_sequence(other, 1, tmp_path / "one", model="small")
    layers.check(other, (1, 0, 100))
    assert [path.name for path in tmp_path.iterdir()] == ["one"]


@pytest.mark.parametrize("number", [1, 2])
def test_a_snapshot_of_each_format_still_opens(number):
    """Each file was written by the first release that had its format. It must never be replaced."""
    config = V4Config(hidden_size=8, heads=1, q_rank=8, o_groups=1, index_topk=2, window=4, ratios=(0, 4, 128))
    state, old = (
        V4State(config, sequences=1, pages=1, max_length=200, max_batch=9),
        Path(__file__).parents[1] / f"format_{number}.safetensors",
    )
    load_sequence(state, 0, old, model="fixture")
    assert state.lengths == [129]
    stored = safetensors.torch.load_file(old)
    assert all(x.any() for x in stored.values())
    torch.testing.assert_close(snapshot(state, 0), stored, rtol=0, atol=0)
    with pytest.raises(ValueError, match="has the rows 'fp8'; it takes 'fp8, hadamard'"):
        load_sequence(
            V4State(config, sequences=1, pages=1, max_length=200, max_batch=9, hadamard=True), 0, old, model="fixture"
        )


def test_a_failed_save_leaves_the_earlier_file(layers, tmp_path, monkeypatch):
    (tmp_path / "one").write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError("no room")))
    with pytest.raises(OSError, match="no room"):
        save_sequence(layers.state(), 0, tmp_path / "one", model="small")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"one": b"earlier"}


def rewritten(path, tensors=dict, **changes):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    safetensors.torch.save_file(tensors(safetensors.torch.load(path.read_bytes())), path, {**metadata, **changes})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is truncated, or no safetensors file"),
        (lambda path: safetensors.torch.save_file({}, path), "has format None; this release reads 1"),
        (partial(rewritten, attn_v4_state="3"), "has format '3'; this release reads 1 and 2"),
        (lambda path: path.write_bytes(path.read_bytes()[:-3000] + bytes(3000)), "do not have the checksum"),
        (partial(rewritten, model="large"), "has the model 'large'; it takes 'small'"),
        (partial(rewritten, config="{}"), "has the config '{}'"),
        (partial(rewritten, length="-1"), "has the length '-1'"),
        (partial(rewritten, length="200"), r"has 1.compressor.tail as \(7, 128\) float32; it takes \(4, 128\) float32"),
        (partial(rewritten, length="999"), "it takes one of up to max_length, 300"),
        (partial(rewritten, tensors=lambda x: dict(list(x.items())[1:])), "as nothing; it takes"),
    ],
)
def test_a_bad_snapshot_changes_nothing(layers, tmp_path, damage, message):
    state = layers.state()
    layers.check(state, (0, 0, 131))
    save_sequence(state, 0, path := tmp_path / "one", model="small")
    damage(path)
    with pytest.raises(ValueError, match=message):
        load_sequence(state, 1, path, model="small")
    assert state.lengths == [131, 0, 0]
    layers.check(state, (0, 0, 5), (1, 1, 140))


def test_a_snapshot_does_not_replace_a_sequence_unasked(layers, tmp_path):
    state = layers.state()
    layers.check(state, (0, 0, 3))
    save_sequence(state, 0, tmp_path / "one", model="small")
    with pytest.raises(ValueError, match="sequence is 0, which has 3 tokens; it takes an empty one"):
        load_sequence(state, 0, tmp_path / "one", model="small")


def test_a_snapshot_follows_the_umask_and_compares_numbers_by_value(layers, tmp_path):
    saved, loaded = (
        V4State(
            replace(layers.config, sliding_rope=Rope(theta)),
            sequences=1,
            pages=1,
            max_length=9,
            max_batch=9,
            quantize=False,
        )
        for theta in (10000, 10000.0)
    )
    before = os.umask(0o027)
    try:
        save_sequence(saved, 0, tmp_path / "one", model="small")
    finally:
        os.umask(before)
    load_sequence(loaded, 0, tmp_path / "one", model="small")
    assert (tmp_path / "one").stat().st_mode & 0o777 == 0o640


SEQUENCES = st.integers(0, 2)
ACTIONS = st.one_of(
    st.tuples(st.just("advance"), st.dictionaries(SEQUENCES, st.sampled_from([1, 3, 9, 70]), min_size=1)),
    st.tuples(st.sampled_from(["call", "call", "fail", "free"]), SEQUENCES),
    st.tuples(st.sampled_from(["finish", "finish", "abandon"])),
    st.tuples(st.sampled_from(["fork", "shorten"]), SEQUENCES, SEQUENCES),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(ACTIONS, min_size=8, max_size=30))
@torch.no_grad()
def test_in_any_order_a_call_is_right_or_refused_and_the_state_is_never_stuck(layers, actions):
    state = layers.state(pages=6)
    layers.check(state, (0, 0, 20), (1, 0, 121), (2, 0, 1))
    rows = [(sequence, at) for sequence, length in enumerate(state.lengths) for at in range(length)]

    def call(layer, weights=None):
        at, is_kept = [at for _, at in rows], [sequence is not None for sequence, _ in rows]
        out = Step(state, layer, weights or layers.weights[layer]).run(layers.texts[0, at])
        torch.testing.assert_close(out[is_kept], layers.expected[0][at, layer][is_kept], rtol=0, atol=1e-4)

    for name, *arguments in actions:
        before = state.lengths
        try:
            if name == "advance":
                state.advance(*arguments)
                rows = [(each, before[each] + n) for each, count in arguments[0].items() for n in range(count)]
            elif name in ("call", "finish"):
                for layer in arguments or range(3):
                    call(layer)
            elif name == "fail":  # after it has written all that it writes
                weights = layers.weights[arguments[0]]
                broken = weights.projections._replace(wo_b=mock.Mock(side_effect=MemoryError))
                with pytest.raises(MemoryError):
                    call(*arguments, weights._replace(projections=broken))
            elif name == "free":
                state.roll_back(*arguments, 0)
                rows = [(None if each == arguments[0] else each, at) for each, at in rows]
            elif name == "shorten":
                state.roll_back(arguments[0], max(1, before[arguments[0]] - arguments[1]))
            else:
                getattr(state, name)(*arguments)
        except ValueError:
            assert state.lengths == before
    state.abandon()
    for sequence in range(3):
        if state._missed_by[sequence] or state.lengths[sequence] > TOKENS - 5:
            state.roll_back(sequence, 0)
    layers.check(state, *((sequence, 0, 5) for sequence in range(3)))
