"""`enable_vsa` on diffusers' own Wan transformer."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from wan_models import KINDS, call, diffusers, gate_weights, wan, with_gradients

import attn_core
from attn_vsa import video_sparse_attention
from attn_vsa.integrations.diffusers import disable_vsa, enable_vsa


@pytest.mark.parametrize(("kind", "fused"), [("", True), *((kind, False) for kind in KINDS)])
def test_at_sparsity_zero_it_equals_the_stock_model(kind, fused):
    model = wan(kind=kind)
    if fused:
        model.fuse_qkv_projections()
    expected = with_gradients(model)
    enable_vsa(model, sparsity=0)
    torch.testing.assert_close(with_gradients(model), expected)


@pytest.mark.gpu
def test_on_a_gpu_it_equals_the_stock_model_as_closely_as_bf16_allows():
    exact = with_gradients(wan(128).cuda())
    model = torch.nn.Module.to(wan(128), "cuda", torch.bfloat16)
    stock = with_gradients(model)
    enable_vsa(model, sparsity=0)
    assert attn_core.explain(call, model).selected in (
        ["vsa.sm90"] if torch.cuda.get_device_capability() == (9, 0) else ["vsa.sm100", "vsa.triton"]
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ours = with_gradients(model)
    if torch.cuda.get_device_capability() == (9, 0):
        launched = " ".join(event.name for event in profile.events())
        assert all(f"block_sparse_{name}" in launched for name in ("forward", "query_gradient", "key_gradients"))
    for got, plain, truth in zip(*([*outs, *grads.values()] for outs, grads in (ours, stock, exact)), strict=True):
        assert (got - truth).norm() <= 2 * (plain - truth).norm()


def test_a_block_computes_vsa_with_its_gate_on_the_grid_that_it_finds(monkeypatch):
    model, weights, seen, inputs = wan(), gate_weights(), [], []
    control = enable_vsa(model, sparsity=0.5, gates=weights)
    model.blocks[1].attn1.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))

    def spy(*args, **options):
        seen.append(options)
        return video_sparse_attention(*args, **options)

    monkeypatch.setattr("attn_vsa.integrations._wan_processor.video_sparse_attention", spy)
    call(model)
    control.sparsity = 0.75
    call(model, (3, 8, 18))
    assert [(each["grid"], each["topk"]) for each in seen[::2]] == [((5, 6, 10), 6), ((3, 4, 9), 1)]
    gate = inputs[0] @ weights["blocks.1.to_gate_compress.weight"].T + weights["blocks.1.to_gate_compress.bias"]
    torch.testing.assert_close(seen[1]["gate"].flatten(2), gate)
    assert not model.blocks[0].to_gate_compress.weight.requires_grad


@pytest.mark.parametrize("kind", KINDS)
def test_dense_layers_are_those_with_their_stock_processor(kind):
    model, by_hand = wan(kind=kind), wan(kind=kind)
    stock, processors = call(model), by_hand.attn_processors
    enable_vsa(by_hand, sparsity=0.5, gates=(weights := gate_weights()))
    sparse = call(by_hand)
    for name in ("blocks.0.attn1", "vace_blocks.0.attn1")[: 1 + (kind == "VACE")]:
        by_hand.get_submodule(name).set_processor(processors[f"{name}.processor"])
    mixed = call(by_hand)
    assert not torch.equal(mixed, sparse)
    assert not torch.equal(mixed, stock)
    for layers, expected in ((1, mixed), (0, sparse), ([-2], mixed), (range(2), stock)):
        enable_vsa(model, sparsity=0.5, gates=weights, dense_layers=layers)
        assert torch.equal(call(model), expected)


def test_the_control_blocks_of_vace_have_gates_too(tmp_path):
    model = wan(kind="VACE")
    enable_vsa(model, sparsity=0.5, gates=gate_weights(), trainable_gates=True)
    assert with_gradients(model)[1]["vace_blocks.1.to_gate_compress.weight"].any()
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.save_pretrained(tmp_path)
    restored = type(model).from_pretrained(tmp_path)
    enable_vsa(restored, sparsity=0.5)
    torch.testing.assert_close(call(restored), call(model))


def test_checkpointing_recomputes_each_pass_with_its_own_grid_and_sparsity():
    results = []
    for checkpointed in (False, True):
        model = wan()
        if checkpointed:
            model.enable_gradient_checkpointing()
        control = enable_vsa(model, sparsity=0.5)
        first = call(model)
        control.sparsity = 0.1
        results.append(with_gradients(model, first, call(model, (6, 10, 20))))
    torch.testing.assert_close(*results)


def test_trainable_gates_start_at_zero_learn_and_save_under_fastvideos_keys(tmp_path):
    model = wan()
    enable_vsa(model, sparsity=0.5)
    ungated = call(model)
    enable_vsa(model, sparsity=0.5, trainable_gates=True)
    (out,), gradients = with_gradients(model)
    assert torch.equal(out, ungated)
    assert all(gradients[name].any() for name in gate_weights())

    torch.optim.SGD(model.parameters(), lr=1).step()
    model.save_pretrained(tmp_path / "transformer", max_shard_size="600KB")
    restored = wan()
    shards = {name: value for file in tmp_path.rglob("*.safetensors") for name, value in load_file(file).items()}
    restored.load_state_dict(shards, strict=False)
    enable_vsa(restored, sparsity=0.5, gates=tmp_path)
    assert torch.equal(call(restored), call(model))


def test_disabling_restores_the_model_and_hands_back_the_gates():
    model, weights = wan(), gate_weights()
    stock, keys, processors = call(model), model.state_dict().keys(), model.attn_processors
    enable_vsa(model, sparsity=0.5, gates=weights)
    sparse, twin = call(model), copy.deepcopy(model)
    assert not torch.allclose(sparse, stock, atol=1e-3)
    torch.testing.assert_close(disable_vsa(model), weights)
    assert (model.state_dict().keys(), model.attn_processors) == (keys, processors)
    assert torch.equal(call(model), stock)
    assert torch.equal(call(twin), sparse)
    assert disable_vsa(model) == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 1.0}, "sparsity is 1.0"),
        ({"tile": (3, 3, 3)}, "tile is .* of volume 27"),
        ({"dense_layers": 3}, "dense_layers is 3; it takes a number of first layers from 0 to 2"),
        ({"dense_layers": -1}, "dense_layers is -1"),
        ({"dense_layers": True}, "dense_layers is True"),
        ({"dense_layers": "0"}, "dense_layers is '0'"),
        ({"dense_layers": [0, 2]}, r"dense_layers is \[0, 2\]; .* indices from -2 to 1"),
        ({"backend": "best"}, "backend is 'best'"),
        ({"gates": {}}, "gates has no blocks.0.to_gate_compress.weight"),
        ({"gates": gate_weights(blocks=1)}, "gates has no blocks.1.to_gate_compress.weight"),
        ({"gates": gate_weights(blocks=3)}, "gates has blocks.2.to_gate_compress.bias; this model has 2 blocks"),
        ({"gates": gate_weights(width=64)}, r"of shape \(64, 64\); this model takes \(128, 128\)"),
        ({"gates": "nowhere"}, "gates is 'nowhere'; it takes a safetensors file"),
        ({"gates": "cut.safetensors"}, "cut.safetensors, which cannot be read"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(gate_weights(), "whole")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "whole").read_bytes()[:-9])
    model = wan()
    before = (model.state_dict().keys(), model.attn_processors, len(model.rope._forward_hooks))
    with pytest.raises(ValueError, match=message):
        enable_vsa(model, **{"sparsity": 0.5, "trainable_gates": True, **options})
    assert (model.state_dict().keys(), model.attn_processors, len(model.rope._forward_hooks)) == before


def test_another_model_is_refused():
    with pytest.raises(TypeError, match="transformer has type Linear; it takes diffusers' WanTransformer3DModel"):
        enable_vsa(torch.nn.Linear(1, 1), sparsity=0.5)


def checkpoint(folder, seed, has_gates=True, **options):
    """Saves a model, and returns its output."""
    model = wan()
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 50
    enable_vsa(model, sparsity=0.5, gates=gate_weights() if has_gates else None)
    model.save_pretrained(folder, **options)
    return call(model)


def loaded(source, gates=None, **options):
    model = diffusers.WanTransformer3DModel.from_pretrained(source, **options)
    enable_vsa(model, sparsity=0.5, gates=gates)
    return call(model)


@pytest.mark.parametrize("is_given", [False, True])
def test_each_transformer_and_variant_of_a_folder_gets_its_own_gates(tmp_path, is_given):
    kinds = [("transformer", None), ("transformer", "ema"), ("transformer_2", None)]
    outputs = [
        checkpoint(tmp_path / name, seed, variant=variant, max_shard_size="600KB")
        for seed, (name, variant) in enumerate(kinds)
    ]
    for (name, variant), expected in zip(kinds, outputs, strict=True):
        got = loaded(tmp_path, tmp_path if is_given else None, subfolder=name, variant=variant)
        torch.testing.assert_close(got, expected)
    with pytest.raises(
        ValueError, match=r"no checkpoint has this model's weights; .* candidates, .*ema.*transformer_2"
    ):
        enable_vsa(wan(), sparsity=0.5, gates=tmp_path)


@pytest.mark.parametrize("has_gates", [False, True])
def test_gates_are_found_from_a_hub_id(tmp_path, monkeypatch, has_gates):
    repository, commit = tmp_path / "models--some--wan", "0" * 40
    expected = checkpoint(repository / "snapshots" / commit / "transformer", 1, has_gates)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    options = {"subfolder": "transformer", "cache_dir": tmp_path, "local_files_only": True}
    with pytest.raises(ValueError, match="loaded from 'some/wan', whose files cannot be found"):
        loaded("some/wan", **options)
    assert torch.equal(loaded("some/wan", False, **options), expected) != has_gates
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert torch.equal(loaded("some/wan", **options), expected)
