"""The layer and `enable_v4` and `enable_dsa` on the tuned kernels."""

import copy
import warnings
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch

from attn_core import use_backend
from attn_core.plugin.bench import relative_error
from attn_sparse_mla_v4 import V4Attention, V4Config, V4State, load_sequence, save_sequence
from attn_sparse_mla_v4._bench.layer_workload import ERROR_LIMIT, LayerWorkload, _Recorder
from attn_sparse_mla_v4._layer import replays, steps
from attn_sparse_mla_v4._layer.checkpoint import random_checkpoint
from attn_sparse_mla_v4.integrations.transformers import enable_dsa, enable_v4

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
GPU = torch.device("cuda", 0)
CONFIG = replace(V4Config.flash(), ratios=(0, 4, 128), index_topk=128)


def served(recorder):
    return {call.func.name().partition("::")[2] for call in recorder.calls if call.func.namespace != "aten"}


class Model:
    """A sliding, a CSA and an HCA layer side by side."""

    def __init__(self, fp8=True, dtype=torch.bfloat16):
        self.layers = [V4Attention(CONFIG, number, fp8=fp8, dtype=dtype, device=GPU) for number in range(3)]
        for layer in self.layers:
            layer.load_checkpoint(random_checkpoint(CONFIG, layer.layer, GPU))
        torch.manual_seed(0)
        self.text = torch.randn(1100, CONFIG.hidden_size, device=GPU, dtype=torch.bfloat16).to(dtype)

    def state(self, **options):
        return V4State(
            CONFIG,
            sequences=3,
            pages=15,
            max_length=1100,
            max_batch=2200,
            drafts=2,
            dtype=self.text.dtype,
            device=GPU,
            **options,
        )

    def run(self, state, x):
        return torch.stack([layer(x, state) for layer in self.layers], 1)

    def feed(self, state, chunks):
        x = torch.cat([self.text[state.lengths[sequence] :][:count] for sequence, count in chunks.items()])
        state.advance(chunks)
        return self.run(state, x)


@pytest.fixture(scope="module")
def model():
    return Model()


@pytest.fixture(scope="module")
def exact():
    """The first sequence in fp32, with nothing quantised but the weights."""
    model = Model(fp8=False, dtype=torch.float32)
    with use_backend("reference"):
        return model.feed(model.state(quantize=False), {0: 1100})


def assert_as_accurate(got, other, exact):
    """Each quantiser amplifies rounding, and may change a selection. So two results can only be equally near."""
    ours, theirs = ((x - exact).norm(dim=2) / exact.norm(dim=2) for x in (got, other))
    assert (ours.mean(0) < 1.15 * theirs.mean(0)).all()
    assert (ours.amax(0) < 1.5 * theirs.amax(0)).all()
    assert relative_error(got[:, ::2], other[:, ::2]) < ERROR_LIMIT


@pytest.mark.parametrize(
    ("fp8", "options"),
    [(True, {}), (True, {"mxfp4": True, "hadamard": True}), (False, {}), (False, {"quantize": False})],
)
def test_the_kernels_serve_and_agree_with_the_reference(fp8, options, exact):
    model, results = Model(fp8), []
    for backend in (None, "reference"):
        state = model.state(**options)
        with use_backend(backend), _Recorder() as recorder:
            results.append(torch.cat([model.feed(state, chunks) for chunks in ({0: 700, 1: 127}, {1: 1, 0: 3})]))
        assert all(("reference" in name) == bool(backend) for name in served(recorder))
    assert_as_accurate(*results, torch.cat([exact[:700], exact[:128], exact[700:703]]))


@pytest.mark.parametrize("config", [V4Config.flash(), V4Config.pro()], ids=["flash", "pro"])
def test_the_released_sizes_up_to_a_million_tokens(config):
    workload = LayerWorkload(config, [(0, 300), (2**20 - 1, 1), (70000, 1)], GPU)
    assert workload.error(workload.run(), workload.selection()) < ERROR_LIMIT


@pytest.mark.parametrize(("tokens", "fusions"), [(1, 0), (100, 1), (8192, 0)])
def test_only_a_short_prefill_takes_root_fusion(tokens, fusions):
    workload = LayerWorkload(V4Config.flash(), [(0, tokens), (2999, 1)], GPU)
    assert sum("cuda_root_fusion" in call.func.name() for call in workload.calls()) == fusions
    assert workload.error(workload.run(), workload.selection()) < ERROR_LIMIT


def test_chunks_forks_and_snapshots_give_the_output_of_one_prefill(model, exact, tmp_path):
    expected, state = model.feed(model.state(), {0: 1100}), model.state()
    got = [model.feed(state, {0: count}) for count in (1, 2, 126, 500, 3, 9)]
    state.fork(0, 1)
    save_sequence(state, 0, tmp_path / "prefix", model="random")
    load_sequence(state, 2, tmp_path / "prefix", model="random")
    rests = [model.feed(state, {sequence: 459}) for sequence in range(3)]
    assert all(torch.equal(rest, rests[0]) for rest in rests)
    assert_as_accurate(torch.cat([*got, rests[0]]), expected, exact)


def test_a_captured_decode_step_follows_the_state_through_rollbacks(model):
    eager, graphed = model.state(graphs=False), model.state()
    for state in (eager, graphed):
        model.feed(state, {0: 760, 1: 1, 2: 120})
        model.feed(state, {0: 3, 1: 3, 2: 3})
    x = model.text[:9].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = model.run(graphed, x)
    for step in range(12):
        x.normal_()
        for state in (eager, graphed):
            state.roll_back(step % 3, state.lengths[step % 3] - 1 - step % 2)
            state.advance({(step + number) % 3: 3 for number in range(3)})
        graph.replay()
        assert torch.equal(out, model.run(eager, x))


@pytest.fixture
def computed(monkeypatch):
    """Has an element for each call that ran a layer's Python code, whether to launch or to capture."""
    calls, compute = [], steps.Step.compute
    monkeypatch.setattr(steps.Step, "compute", lambda step, x: (calls.append(step._state), compute(step, x))[1])
    return calls


def prefilled(model, **options):
    states = model.state(graphs=False, **options), model.state(**options)
    for state in states:
        model.feed(state, {0: 760, 1: 4, 2: 120})
    return states


@pytest.mark.parametrize(("fp8", "options"), [(True, {}), (False, {"quantize": False})])
def test_short_steps_are_replayed_and_give_the_bits_of_launches(fp8, options, computed):
    model = Model(fp8)
    launched, replayed = prefilled(model, **options)
    computed.clear()
    results = []
    for step in range(24):
        chunks = [{0: 1, 1: 1}, {2: 3, 0: 1}, {1: 1, 2: 1}, {1: 1, 0: 3}][step % 4]
        with torch.inference_mode(step % 5 == 0):
            results.append([])
            for state in (launched, replayed):
                state.advance(chunks)
                x = model.text[step:][: sum(chunks.values())]
                results[-1].append([layer(x, state) for layer in model.layers])
                state.roll_back(0, state.lengths[0] - (step % 4 == 3))
    assert all(torch.equal(a, b) for pair in results for a, b in zip(*pair, strict=True))
    assert computed.count(replayed) == 3 * 3 * 2  # shapes, layers, and a launch and a capture


def test_a_replay_follows_weights_pins_and_streams():
    model = Model()
    states, layer = prefilled(model), model.layers[1]
    for state in states:
        state.advance({0: 1})

    def agreed():
        results = [layer(model.text[:1], state) for state in states for _ in range(3)]
        assert all(torch.equal(each, results[0]) for each in results)
        return results[0]

    first = agreed()
    with use_backend("reference"):
        assert not torch.equal(agreed(), first)
    layer.sink += 5
    assert not torch.equal(changed := agreed(), first)
    earlier, layer.sink = layer.sink, layer.sink - 10
    assert not torch.equal(agreed(), changed)
    layer.sink = earlier
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(agreed(), changed)


def test_a_replay_does_not_excuse_a_layer_from_a_step(model):
    _, state = prefilled(model)
    for _ in range(3):
        model.feed(state, {0: 1})
    state.advance({0: 1})
    with pytest.raises(ValueError, match=r"still waits for the layers \[0, 1, 2\]"):
        state.advance({0: 1})


def test_only_the_latest_shapes_keep_their_graphs_and_none_outlives_its_state(model, computed, monkeypatch):
    monkeypatch.setattr(replays, "MOST_SHAPES", 1)
    launched, replayed = prefilled(model)
    computed.clear()
    for count in (1, 1, 1, 2, 2, 2, 1, 1, 1):
        assert torch.equal(model.feed(launched, {0: count}), model.feed(replayed, {0: count}))
    assert computed.count(replayed) == 3 * 3 * 2
    computed.clear()
    graphs = weakref.ref(replays._graphs[replayed][torch.cuda.current_stream()])
    del replayed
    assert graphs() is None


def test_the_layer_compiles_into_one_graph(model):
    state = model.state()
    model.feed(state, {0: 700})
    state.advance({0: 1})
    x, layer = model.text[:1], model.layers[1]
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x, state), layer(x, state))


@pytest.mark.parametrize("quantize", [False, True])
def test_enable_v4_in_bf16_at_the_real_head_sizes(quantize):
    pytest.importorskip("transformers")
    from v4_models import REAL_HEADS, small_model

    sizes = {"hidden_size": 256, "num_attention_heads": 64, "o_groups": 8, "sliding_window": 128, "index_topk": 96}
    stock = small_model(**REAL_HEADS, **sizes).to(GPU, torch.bfloat16)
    exact, ours = copy.deepcopy(stock).float(), copy.deepcopy(stock)
    enable_v4(ours, quantize=quantize)
    ids = torch.randint(3, 64, (2, 500), device=GPU)
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(500) >= torch.tensor([[0], [37]])).long().to(GPU)}
    with torch.no_grad():
        with _Recorder() as recorder:
            options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
            generated = ours.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        whole = {
            "input_ids": generated.sequences,
            "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 12), value=1),
        }
        got, theirs, expected = (each(**whole).logits[:, 37:].float() for each in (ours, stock, exact))

    wanted = {"sm90_forward", "cuda_topk", "cuda_insert_rows", "cuda_compress", "cuda_save_state", "cuda_entry_slots"}
    quantised = {"sm90_logits", "cuda_index_queries", "cuda_gather_rows", "cuda_combine_indices"}
    assert served(recorder) == (wanted | quantised if quantize else wanted)

    def typical(a, b):
        """A median, since rounding also sends a few tokens to other experts."""
        return ((a - b).norm(dim=2) / b.norm(dim=2)).median()

    limit = 0.05 if quantize else 2 * typical(theirs, expected)
    steps = torch.stack(generated.logits, 1)
    assert typical(got, expected) < limit
    assert typical(steps, expected[:, -13:-1]) < limit
    assert relative_error(got, expected) < 0.2
    assert (steps.argmax(2) == expected[:, -13:-1].argmax(2)).float().mean() > 0.7


def waits_of(function):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return [each.filename for each in caught if "synchronizing" in str(each.message)]


def test_no_step_waits_for_the_device(model):
    state = model.state()
    assert waits_of(lambda: model.text[0, 0].item())
    for chunks in ({0: 700, 1: 255}, {1: 1, 0: 3}, {1: 1, 0: 3}, {1: 1, 0: 3}, {0: 50}):
        assert not waits_of(partial(model.feed, state, chunks))


@torch.no_grad()
def test_enable_v4_waits_for_the_device_only_in_its_first_layer():
    pytest.importorskip("transformers")
    from v4_models import REAL_HEADS, small_model

    counts, ids = [], torch.randint(3, 64, (2, 41), device=GPU)
    for ratios in ([4], [4, 128, 0, 4]):
        model = small_model(**REAL_HEADS, compress_ratios=ratios, num_hidden_layers=len(ratios)).to(GPU, torch.bfloat16)
        enable_v4(model)
        cache = model(ids[:, :40], use_cache=True).cache
        counts.append(sum("attn_" in name for name in waits_of(partial(model, ids[:, 40:], cache=cache))))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize(("family", "heads"), [("deepseek_v32", 64), ("glm_moe_dsa", 32)])
@torch.no_grad()
def test_enable_dsa_in_bf16_at_the_real_latent_sizes(family, heads, quantize):
    pytest.importorskip("transformers")
    from v4_models import REAL_LATENTS, small_dsa_model

    sizes = {"num_attention_heads": 64, "num_key_value_heads": 64, "index_n_heads": heads, "index_topk": 256}
    stock = small_dsa_model(family, **REAL_LATENTS, **sizes).to(GPU, torch.bfloat16)
    exact, ours, ids = copy.deepcopy(stock).float(), copy.deepcopy(stock), torch.randint(3, 64, (2, 700), device=GPU)
    enable_dsa(ours, quantize=quantize)
    with _Recorder() as recorder:
        first = ours(ids[:, :-1], use_cache=True)
        got = torch.cat([first.logits, ours(ids[:, -1:], cache=first.cache).logits], dim=1)
    assert served(recorder) == {"sm90_forward", "cuda_topk"} | ({"sm90_logits"} if quantize else set())
    expected = exact(ids).logits
    assert relative_error(got, expected) < (0.05 if quantize else 1.5 * relative_error(stock(ids).logits, expected))
