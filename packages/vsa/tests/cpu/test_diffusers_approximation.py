"""`enable_approximate_attention` on tiny models and pipelines of the real diffusers."""

import copy
import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from video_models import HEADS, LIKE_WAN, MODELS, Tiny, common, diffusers, generate, prompt, tiny, wan_pipeline

from attn_vsa import approximate_attention
from attn_vsa._ops.approximate.cases import dense_attention
from attn_vsa.integrations import _run
from attn_vsa.integrations._diffusers_models import family_of, layers_of
from attn_vsa.integrations._text_masks import lengths_of
from attn_vsa.integrations.diffusers import disable_approximate_attention, enable_approximate_attention

everywhere = partial(enable_approximate_attention, dense_steps=0, dense_layers=0, min_tokens=0)


@pytest.fixture
def calls(monkeypatch):
    """The tensors, options and output of each call of the op."""
    seen = []

    def spy(*qkv, **options):
        results = approximate_attention(*qkv, **options)
        seen.append((qkv, options, results[0]))
        return results

    monkeypatch.setattr(_run, "approximate_attention", spy)
    return seen


def hooks_of(model):
    return [(sorted(vars(module)), len(module._forward_pre_hooks)) for module in model.modules()]


def sparse_steps(control):
    return [entry.step for entry in control.report().entries if entry.reason is None]


@pytest.mark.parametrize("name", MODELS)
def test_each_model(name, calls):
    run = tiny(name)
    stock, before = run(), hooks_of(run.model)
    everywhere(run.model, density=1)
    torch.testing.assert_close(run(), stock, atol=1e-4, rtol=1e-4)

    calls.clear()
    control = everywhere(run.model, density=0.3)
    assert not torch.equal(run(), stock)
    entries = control.report().entries
    assert {(each.layer, each.reason, each.grid) for each in entries} == {(0, None, run.grid), (1, None, run.grid)}
    assert (entries[-1].prefix, entries[-1].suffix) == (run.prefix, run.suffix)
    assert all(each.density == pytest.approx(0.3, abs=0.03) for each in entries)
    (q, k, v), options, out = calls[-1]
    token, text = torch.arange(q.shape[1]), slice(run.prefix) if run.prefix else slice(q.shape[1] - run.suffix, None)
    is_key = None if options["suffix_lengths"] is None else token < 420 + options["suffix_lengths"][:, None]
    assert (is_key is not None) == name.startswith("Hunyuan")
    torch.testing.assert_close(out[:, text].double(), dense_attention(q, k, v, is_key)[:, text], atol=1e-5, rtol=0)

    disable_approximate_attention(run.model)
    assert hooks_of(run.model) == before
    assert torch.equal(run(), stock)


def test_a_causal_mask_runs_dense_and_the_report_says_so():
    run = Tiny(diffusers.SkyReelsV2Transformer3DModel(**LIKE_WAN, num_frame_per_block=2), common(4, 4, 12, 16))
    stock, control = run(), everywhere(run.model, density=0.1)
    torch.testing.assert_close(run(), stock)
    assert "a mask that is more than padded text" in str(control.report())


def test_which_masks_are_lengths():
    def lengths(*rows, additive=None):
        mask = torch.tensor([[int(x) for x in row] for row in rows], dtype=torch.bool)
        found = lengths_of(mask if additive is None else torch.where(mask, 0, additive), 1, 6, 2, 2)
        return found and [x.item() for x in found]

    assert lengths("101110") == lengths("101110", additive=-torch.inf) == lengths("101110", additive=-1e4) == [1, 1]
    assert lengths("001100") == [0, 0]
    assert lengths("101110", "000000", *["101110"] * 3, "000000") == [1, 1]
    assert lengths("101110", "000000", *["101110"] * 2, "101100", "000000") is None
    assert lengths("011111") is lengths("110111") is lengths("111101") is lengths("101110", additive=-2.0) is None


def test_a_latent_that_is_no_grid_runs_without_one():
    run = tiny("Flux")
    control = everywhere(run.model, density=0.5)
    run(img_ids=run.inputs["img_ids"].flip(0))
    assert {(each.reason, each.grid, each.prefix) for each in control.report().entries} == {(None, None, 7)}


def test_the_model_s_own_backend_serves_dense_calls_and_other_models_are_left_alone(monkeypatch):
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry as registry

    run, other, used = tiny("Wan"), tiny("Wan"), []
    stock, real = other(), registry._backends["_native_math"]
    monkeypatch.setitem(registry._backends, "_native_math", lambda **x: used.append(x["key"].shape[1]) or real(**x))
    control = everywhere(run.model, density=0.3, dense_layers=[-1])
    for module in run.model.modules():
        if hasattr(module, "processor"):
            module.set_attention_backend("_native_math")
    run()
    assert used == [7, 420, 7]
    assert sorted((each.layer, each.reason) for each in control.report().entries) == [(0, None), (1, "dense_layers")]
    assert torch.equal(other(), stock)


@pytest.mark.parametrize("transformers", [1, 2])
@pytest.mark.parametrize("guidance", [1, 5])
def test_a_pipeline_s_steps(transformers, guidance):
    pipeline, passes = wan_pipeline(transformers), 1 + (guidance > 1)
    stock = generate(pipeline, guidance_scale=guidance)
    control = enable_approximate_attention(pipeline, density=0.4, dense_steps=0.4, min_tokens=0)
    first = generate(pipeline, guidance_scale=guidance)
    assert sparse_steps(control) == sorted([2, 3, 4] * passes)

    def interrupt(*_, **__):
        if len(sparse_steps(control)) == passes:
            raise KeyboardInterrupt

    hook = (pipeline.transformer_2 or pipeline.transformer).blocks[1].attn1.to_q.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate(pipeline, guidance_scale=guidance)
    hook.remove()
    assert not torch._C._len_torch_function_stack()
    assert torch.equal(generate(pipeline, guidance_scale=guidance), first)
    generate(pipeline, 10, guidance_scale=1, height=96)
    assert sparse_steps(control) == [4, 5, 6, 7, 8, 9]
    assert control.report().entries[-1].grid == (3, 6, 14)
    disable_approximate_attention(pipeline)
    assert torch.equal(generate(pipeline, guidance_scale=guidance), stock)
    assert not torch.equal(first, stock)


@pytest.mark.parametrize("times", [(900, 900, 600, 600, 300), (100, 100, 400, 400, 700)])
def test_a_transformer_alone_follows_the_timestep_in_either_direction(times):
    run = tiny("Wan")
    control = enable_approximate_attention(run.model, density=0.5, dense_steps=1, min_tokens=0)
    for _ in range(2):
        for time in times:
            run(time)
        assert sparse_steps(control) == [1, 1, 2]


def test_by_default_a_short_sequence_stays_dense():
    run = tiny("Wan")
    stock, control = run(), enable_approximate_attention(run.model, dense_steps=0)
    assert torch.equal(run(), stock)
    assert {each.reason for each in control.report().entries} == {"fewer than min_tokens"}


def test_each_pass_carries_its_own_grouping_for_some_steps(calls):
    pipeline = wan_pipeline()
    control = everywhere(pipeline, dense_layers=1, regroup_steps=3)
    generate(pipeline)
    assert [options["state"] is None for _, options, _ in calls[::2]] == [True, False, False, True, False]
    assert calls[2][1]["state"] is not calls[3][1]["state"]
    assert not control._run._states


def test_the_report(tmp_path):
    pipeline = wan_pipeline()
    control = enable_approximate_attention(pipeline, density=0.5, min_tokens=0)
    assert str(control.report()) == "Nothing has run."
    generate(pipeline)
    lines = [line.split() for line in str(control.report()).splitlines()]
    assert lines[1] == ["0", "0", "of", "4", "100.0%", "0.0%", "dense_steps"]
    assert lines[2][:4] + lines[2][6:] == ["1", "2", "of", "4", "dense_layers"]
    assert lines[-1][:4] == ["1", "8", "of", "10"]
    control.report().save(tmp_path / "report.png")
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("comes_first", [True, False])
def test_with_sequential_offloading(comes_first):
    run = tiny("Wan")
    stock, offload = run(), partial(pytest.importorskip("accelerate").cpu_offload, run.model, torch.device("cpu"))
    everywhere(run.model, density=0.3)
    sparse = run()
    disable_approximate_attention(run.model)
    for action in (offload, partial(everywhere, run.model, density=0.3))[:: 1 if comes_first else -1]:
        action()
    assert torch.equal(run(), sparse)
    disable_approximate_attention(run.model)
    assert torch.equal(run(), stock)


def test_the_example(tmp_path, capsys):
    av = pytest.importorskip("av")
    compare = runpy.run_path(str(Path(__file__).parents[2] / "examples/compare_videos.py"))["compare"]
    call = prompt() | {"num_inference_steps": 3, "height": 96, "width": 128}
    compare(wan_pipeline(), call, {"density": 0.3, "min_tokens": 0}, 0, tmp_path / "new")
    assert 20 < float(re.search(r"PSNR (\S+) dB", capsys.readouterr().out)[1]) < 200
    for name in ("dense", "approximate"):
        with av.open(tmp_path / "new" / f"{name}.mp4") as file:
            assert len(list(file.decode())) == 9


@pytest.mark.parametrize("name", ["Wan", "Hunyuan"])
@pytest.mark.parametrize("whole", [False, True])
def test_compiled_with_no_break_and_no_graph_for_each_layer_or_step(name, whole):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    run, counter = tiny(name), CompileCounterWithBackend("aot_eager")
    control = everywhere(run.model, density=0.3, dense_steps=1)
    eager = [run(time) for time in (900, 600, 300)]
    (run.model.compile if whole else run.model.compile_repeated_blocks)(backend=counter, fullgraph=True)
    for time, expected in zip((900, 600, 300), eager, strict=True):
        torch.testing.assert_close(run(time), expected, atol=1e-4, rtol=1e-4)
    assert sparse_steps(control) == [1, 1, 2, 2]
    assert counter.frame_count == (2 if whole else {"Wan": 2, "Hunyuan": 6}[name])  # whole: the hook, and the model


def test_an_unknown_model_runs_without_a_grid_where_it_has_only_its_latent():
    sizes = {"in_channels": 4, "num_layers": 2, "sample_size": 40, "cross_attention_dim": 32, "caption_channels": 16}
    run = Tiny(
        diffusers.PixArtTransformer2DModel(**HEADS, **sizes, use_additional_conditions=False).eval(), common(4, 40, 40)
    )
    stock, control = run(), everywhere(run.model, density=1)
    torch.testing.assert_close(run(), stock, atol=1e-4, rtol=1e-4)
    assert [(each.reason, each.grid) for each in control.report().entries] == [(None, None)] * 2

    joint = diffusers.SD3Transformer2DModel(**HEADS, num_layers=2, caption_projection_dim=32)
    with pytest.raises(TypeError, match="SD3Transformer2DModel is not known to have self-attention over its latent"):
        enable_approximate_attention(joint)


def test_a_copy_of_the_model_is_a_model_of_its_own():
    run = tiny("Wan")
    stock, control = run(), everywhere(run.model, density=0.3)
    twin = run._replace(model=copy.deepcopy(run.model))
    sparse = twin()
    assert not control.report().entries
    assert torch.equal(run(), sparse)
    disable_approximate_attention(twin.model)
    assert torch.equal(twin(), stock)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"density": 0.2, "max_error": 0.1}, "give at most one"),
        ({"dense_steps": -1}, "dense_steps is -1"),
        ({"dense_steps": 2.5}, "dense_steps is 2.5"),
        ({"dense_steps": 0.2}, "dense_steps is the share 0.2; give the pipeline"),
        ({"dense_layers": [2]}, r"dense_layers is \[2\]"),
        ({"min_tokens": "1k"}, "min_tokens is '1k'"),
        ({"regroup_steps": 0}, "regroup_steps is 0"),
        ({"backend": "fast"}, "backend is 'fast'"),
    ],
)
def test_bad_input_leaves_the_earlier_settings(options, message):
    run = tiny("Wan")
    everywhere(run.model, density=0.3)
    before = run()
    with pytest.raises(ValueError, match=message):
        enable_approximate_attention(run.model, **options)
    assert torch.equal(run(), before)


def test_what_is_no_model_and_a_call_with_gradients_raise():
    with pytest.raises(TypeError, match="pipeline_or_transformer has type Linear"):
        enable_approximate_attention(torch.nn.Linear(1, 1))
    run = tiny("Wan")
    everywhere(run.model)
    with pytest.raises(ValueError, match="approximate attention is for inference"):
        run.model(**run.inputs)


@pytest.mark.parametrize("name", ["Cosmos", "LTX-2", "Kandinsky", "Hunyuan 1.5", "Flux", "CogVideoX"])
def test_the_other_processors_compile_too(name):
    torch.compiler.reset()
    run = tiny(name)
    control = everywhere(run.model, density=0.3)
    eager = run()
    for _, module in layers_of(run.model, family_of(run.model)):
        module.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(run(), eager)
    assert sparse_steps(control) == [0] * 4
