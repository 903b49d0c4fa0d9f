from dataclasses import replace

import pytest
import torch

from attn_core import use_backend
from attn_core.plugin.bench import relative_error
from attn_sparse_mla_v4 import Rope, V4Attention, V4Config, V4State
from attn_sparse_mla_v4._layer import plan, steps
from attn_sparse_mla_v4._layer.checkpoint import random_checkpoint

pytest.importorskip("transformers")
from v4_models import checkpoint_of, config_of, small_model


def state_of(config, **changes):
    return V4State(
        config, sequences=1, pages=2, max_length=300, max_batch=300, quantize=False, dtype=torch.float32, **changes
    )


def test_a_checkpoint_gives_the_outputs_of_transformers():
    model, calls = small_model(), []
    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(
            lambda _, args, kwargs, result: calls.append(((*args, kwargs.get("hidden_states"))[0][0], result[0][0])),
            with_kwargs=True,
        )
    with torch.no_grad():
        model(torch.randint(64, (1, 270)))
    state = state_of(config := config_of(model))
    state.advance({0: 270})
    assert len(calls) == 3
    for number, (x, expected) in enumerate(calls):
        layer = V4Attention(config, number, fp8=False, dtype=torch.float32)
        layer.load_checkpoint(checkpoint_of(model))
        torch.testing.assert_close(layer(x, state), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.uint8, torch.float32])
def test_fp8_weights_are_scaled_by_block(scale_dtype):
    model = small_model(hidden_size=160, q_lora_rank=130)
    tensors, codes = checkpoint_of(model), torch.randn(130, 160).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1, 2], [0.25, 8]])
    stored = scales.to(torch.float8_e8m0fnu).view(torch.uint8) if scale_dtype == torch.uint8 else scales.to(scale_dtype)
    layer = V4Attention(config_of(model), 1, fp8=False)
    layer.load_checkpoint({**tensors, "layers.1.attn.wq_a.weight": codes, "layers.1.attn.wq_a.scale": stored})
    expected = codes.float()
    expected[:128, 128:] *= 2
    expected[128:, :128] *= 0.25
    expected[128:, 128:] *= 8
    assert torch.equal(layer.wq_a_and_wkv[:130].float(), expected)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (None, "tensors has no 'layers.0.attn.wo_b.weight'"),
        (torch.zeros(64, 3), r"wo_b.weight'\] has shape \(64, 3\)"),
        (torch.zeros(64, 32).to(torch.float8_e4m3fn), "tensors has no 'layers.0.attn.wo_b.scale'"),
    ],
)
def test_a_bad_checkpoint_changes_no_weight(weight, message):
    model = small_model()
    tensors, layer = (
        {**checkpoint_of(model), "layers.0.attn.wo_b.weight": weight},
        V4Attention(config_of(model), 0, fp8=False),
    )
    with pytest.raises(ValueError, match=message):
        layer.load_checkpoint({name: x for name, x in tensors.items() if x is not None})
    assert not any(buffer.any() for buffer in layer.buffers())


def test_bad_calls():
    state = state_of(config := config_of(small_model()))
    state.advance({0: 2})
    with pytest.raises(ValueError, match="layer is 3; it takes 0 to 2"):
        V4Attention(config, 3)
    with pytest.raises(ValueError, match=r"x has shape \(3, 64\); it takes a row for each token of the step"):
        V4Attention(config, 0, fp8=False, dtype=torch.float32)(torch.zeros(3, 64), state)
    with pytest.raises(ValueError, match="x is float32 on cpu; it must match the layer, bfloat16"):
        V4Attention(config, 0, fp8=False)(torch.zeros(2, 64), state)
    with pytest.raises(ValueError, match="fp8 is True, which takes a head_dim of 512"):
        V4Attention(config, 0)
    state.roll_back(0, 0)
    with pytest.raises(ValueError, match=r"state has no step under way; call its advance\(\) first"):
        V4Attention(config, 0, fp8=False)(torch.zeros(2, 64), state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: replace(V4Config.pro(), window=0), "window is 0; it takes an int from 1"),
        (lambda: replace(V4Config.pro(), ratios=[4]), r"ratios is \[4\]; it takes a tuple"),
        (lambda: replace(V4Config.pro(), rope_dim=130), "rope_dim is 130"),
        (lambda: replace(V4Config.pro(), o_groups=5), "o_groups is 5"),
        (lambda: Rope(0), "theta is 0; it takes a finite number above 0"),
        (lambda: state_of(NARROW, mxfp4=True), "mxfp4 is True, which takes quantize=True"),
        (lambda: V4Attention(NARROW, 0, dtype=torch.int8), "dtype is torch.int8"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_released_models_layers():
    flash, pro = V4Config.flash().ratios, V4Config.pro().ratios
    assert [[ratios.count(ratio) for ratio in (0, 4, 128)] for ratios in (flash, pro)] == [[2, 21, 20], [0, 30, 31]]
    assert set(flash[2::2]) == set(pro[2::2]) == {4}


NARROW = V4Config(
    hidden_size=128, heads=2, q_rank=128, o_groups=2, o_rank=128, index_heads=8, index_topk=40, ratios=(0, 4, 128)
)


def outputs(*chunks, fp8=True, released=True, dtype=torch.float32, call=lambda layer: layer, **options):
    """Of the three layers, for two sequences of which the second lags."""
    x = torch.randn(300, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    state, results = V4State(NARROW, sequences=2, pages=4, max_length=300, max_batch=400, dtype=x.dtype, **options), []
    layers = [V4Attention(NARROW, number, fp8=fp8, dtype=x.dtype) for number in range(3)]
    for layer in layers:
        layer.load_checkpoint(random_checkpoint(NARROW, layer.layer, x.device, fp8=released))
    for count in chunks or (290, 1, 9):
        step = torch.cat([x[state.lengths[1] :][:2], x[state.lengths[0] :][:count]])
        state.advance({1: 2, 0: count})
        results.append(torch.stack([call(layer)(step, state)[2:] for layer in layers], 1))
    return torch.cat(results).float()


@pytest.mark.parametrize("options", [{}, {"released": False}, {"mxfp4": True, "hadamard": True}], ids=str)
def test_fp8_products_and_caches_stay_near_the_unquantised_layer(options):
    exact = outputs(fp8=False, quantize=False, released=options.get("released", True))
    errors = (outputs(**options) - exact).norm(dim=2) / exact.norm(dim=2)
    assert 0.01 < errors[:, ::2].max() < 0.15
    assert errors[:160, 1].max() < 0.15  # before a selection is made
    assert errors[160:, 1].mean() < 0.3


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(steps, "MOST_FOR_ROOT", 0), (plan, "_FEWEST_TO_WIDEN", 2), (plan, "_WIDENED_ENTRIES", 0)],
)
def test_the_faster_ways_give_the_same_output(module, name, value, monkeypatch):
    expected = outputs(hadamard=True, dtype=torch.bfloat16)
    monkeypatch.setattr(module, name, value)
    got = outputs(hadamard=True, dtype=torch.bfloat16)
    # An fp32 sum in another order now and then moves one code.
    assert ((got - expected).norm(dim=2) < 1e-5 * expected.norm(dim=2)).float().mean() > 0.95
    assert relative_error(got, expected) < 1e-3


def test_the_layer_compiles_into_one_graph():
    torch.compiler.reset()
    compiled = outputs(
        170, call=lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager") if layer.layer == 1 else layer
    )
    assert torch.equal(compiled, outputs(170))


def test_a_pin_of_attention_leaves_the_stages_free():
    """Which is how it reaches attention, and fails there on the CPU."""
    with use_backend("mla.sm90"), pytest.raises(ValueError, match=r"sparse_mla: the pinned backend mla\.sm90"):
        outputs(170)


def test_without_a_checkpoint_it_raises_and_with_one_a_backward_does():
    model = small_model()
    state, x = state_of(config := config_of(model)), torch.randn(5, 64, requires_grad=True)
    state.advance({0: 5})
    layer = V4Attention(config, 1, fp8=False, dtype=torch.float32)
    with pytest.raises(ValueError, match=r"layer 1 has no weights .* call its load_checkpoint"):
        layer(x, state)
    layer.load_checkpoint(checkpoint_of(model))
    with pytest.raises(RuntimeError, match="V4Attention has no backward"):
        layer(x, state).add_(1).sum().backward()
