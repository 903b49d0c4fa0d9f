"""Both integrations in a whole pipeline, beside features of diffusers that come before or after them."""

import pytest
import torch
from video_models import diffusers, generate, wan_pipeline

from attn_vsa.integrations.diffusers import (
    disable_approximate_attention,
    disable_vsa,
    enable_approximate_attention,
    enable_vsa,
)


def with_lora(model):
    model.add_adapter(
        pytest.importorskip("peft").LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    )


def with_first_block_cache(model):
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10))


FEATURES = {
    "lora": with_lora,
    "fused qkv": lambda model: model.fuse_qkv_projections(),
    "group offload": lambda model: model.enable_group_offload("cpu", num_blocks_per_group=1),
    "fp8 layers": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    "first-block cache": with_first_block_cache,
}


@pytest.fixture(params=FEATURES)
def feature(request):
    return request.param


@pytest.fixture(params=["feature first", "feature last"])
def with_feature(request, feature):
    """Makes a pipeline with the feature and whatever `enable` does, and returns both."""

    def make(enable=lambda _: None):
        pipeline = wan_pipeline()
        control = enable(pipeline) if request.param == "feature last" else None
        torch.manual_seed(1)
        FEATURES[feature](pipeline.transformer)
        return pipeline, control or enable(pipeline)

    return make


def test_approximate_attention(feature, with_feature):
    stock = generate(with_feature()[0], 2)
    everywhere = {"density": 1, "dense_steps": 0, "dense_layers": 0, "min_tokens": 0}
    ours, control = with_feature(lambda pipeline: enable_approximate_attention(pipeline, **everywhere))
    torch.testing.assert_close(generate(ours, 2), stock, atol=1e-4, rtol=1e-4)
    second_step = [entry.reason for entry in control.report().entries if entry.step == 1]
    assert second_step == [None] * (2 if "cache" in feature else 4)
    disable_approximate_attention(ours)
    assert torch.equal(generate(ours, 2), stock)


def test_vsa_with_gates(with_feature):
    theirs, _ = with_feature()
    ours, control = with_feature(lambda pipeline: enable_vsa(pipeline.transformer, sparsity=0, trainable_gates=True))
    for size in ({}, {"height": 96}):
        stock = generate(theirs, 2, **size)
        torch.testing.assert_close(generate(ours, 2, **size), stock, atol=1e-4, rtol=1e-4)
    control.sparsity = 0.8
    assert not torch.allclose(generate(ours, 2, **size), stock, atol=1e-4, rtol=1e-4)
    disable_vsa(ours.transformer)
    assert torch.equal(generate(ours, 2, **size), stock)


def test_gates_get_the_dtype_in_which_fp8_layers_compute():
    model = wan_pipeline().transformer
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    enable_vsa(model, sparsity=0.5, trainable_gates=True)
    assert {block.to_gate_compress.weight.dtype for block in model.blocks} == {torch.bfloat16}
