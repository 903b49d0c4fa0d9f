import pytest
import torch

from attn_sparse_mla_v4.layer.module import V4Attention
from attn_sparse_mla_v4.layer.state import V4State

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
    batch = state.advance({0: 270})
    assert len(calls) == 3
    for number, (x, expected) in enumerate(calls):
        layer = V4Attention(config, number, dtype=torch.float32)
        layer.load_checkpoint(checkpoint_of(model))
        torch.testing.assert_close(layer(x, state, batch), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.uint8, torch.float32])
def test_fp8_weights_are_scaled_by_block(scale_dtype):
    model = small_model(hidden_size=160, q_lora_rank=130)
    tensors, codes = checkpoint_of(model), torch.randn(130, 160).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1, 2], [0.25, 8]])
    stored = scales.to(torch.float8_e8m0fnu).view(torch.uint8) if scale_dtype == torch.uint8 else scales.to(scale_dtype)
    layer = V4Attention(config_of(model), 1)
    layer.load_checkpoint({**tensors, "layers.1.attn.wq_a.weight": codes, "layers.1.attn.wq_a.scale": stored})
    expected = codes.float()
    expected[:128, 128:] *= 2
    expected[128:, :128] *= 0.25
    expected[128:, 128:] *= 8
    assert torch.equal(layer.wq_a.weight.float(), expected)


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
    tensors, layer = {**checkpoint_of(model), "layers.0.attn.wo_b.weight": weight}, V4Attention(config_of(model), 0)
    before = layer.wq_a.weight.clone()
    with pytest.raises(ValueError, match=message):
        layer.load_checkpoint({name: x for name, x in tensors.items() if x is not None})
    assert torch.equal(layer.wq_a.weight, before)


def test_bad_calls():
    state = state_of(config := config_of(small_model()))
    batch = state.advance({0: 2})
    with pytest.raises(ValueError, match="layer is 3; it takes 0 to 2"):
        V4Attention(config, 3)
    with pytest.raises(ValueError, match=r"x has shape \(3, 64\); it takes a row for each token of the batch"):
        V4Attention(config, 0, dtype=torch.float32)(torch.zeros(3, 64), state, batch)
    with pytest.raises(ValueError, match="x is float32 on cpu; it must match the layer, bfloat16"):
        V4Attention(config, 0)(torch.zeros(2, 64), state, batch)
