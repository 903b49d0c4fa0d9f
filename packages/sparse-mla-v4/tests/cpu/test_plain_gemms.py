"""What needs no GPU of the layer on 8.x and 12.x. The CPU passes for one of them."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from attn_core._dispatch import devices, resolution
from attn_core.plugin.bench import relative_error
from attn_sparse_mla_v4 import V4Attention, V4Config, V4State
from attn_sparse_mla_v4._layer import plain_gemms
from attn_sparse_mla_v4._layer.checkpoint import random_checkpoint
from attn_sparse_mla_v4._ops import quantized

pytestmark = pytest.mark.usefixtures("fresh_state")
CPU = torch.device("cpu")
CONFIG = replace(
    V4Config.flash(), hidden_size=256, heads=16, o_groups=2, q_rank=128, o_rank=128, index_topk=8, ratios=(4,)
)


@pytest.fixture(params=["8.0", "8.6", "8.9", "12.0", "12.1"])
def gpu(request, monkeypatch):
    monkeypatch.setattr(plain_gemms, "device_facts", lambda _: devices.describe(request.param))
    return devices.describe(request.param)


def loaded(**options):
    layer = V4Attention(CONFIG, 0, **options)
    layer.load_checkpoint(random_checkpoint(CONFIG, 0, CPU))
    return layer


def run(layer, *counts):
    state, generator = (
        V4State(CONFIG, sequences=1, pages=1, max_length=64, max_batch=64),
        torch.Generator().manual_seed(0),
    )
    for count in counts:
        state.advance({0: count})
        yield layer(torch.randn(count, CONFIG.hidden_size, generator=generator).bfloat16(), state)


def test_the_default_layer_is_right_and_resolves_ahead_of_time(gpu, monkeypatch):
    monkeypatch.setenv("ATTN_AOT_ONLY", "1")
    with mock.patch.object(resolution, "explain_call", wraps=resolution.explain_call) as asked:
        first, *_ = run(loaded(), 30, 20, 1)
    served = {
        resolution.explain_call(replace(each.args[0], device=gpu), None).selected for each in asked.call_args_list
    }
    assert served == {"mla.sm80", "v4.sm80", "v4.cuda"}
    assert relative_error(first, next(run(loaded(fp8=False), 30))) < (0.08 if gpu.capability >= (8, 9) else 1e-6)


def test_the_copies_follow_the_weights_in_place_and_are_not_saved(gpu):
    layer, other = V4Attention(CONFIG, 0), loaded()
    addresses = [each.data_ptr() for each in layer.buffers()]
    layer.load_state_dict(other.state_dict())
    assert [each.data_ptr() for each in layer.bfloat16().buffers() if not each.is_floating_point()][-8:] == addresses[
        -8:
    ]
    assert torch.equal(next(run(layer, 5)), next(run(other.bfloat16(), 5)))
    assert not any("plain" in name for name in layer.state_dict())


def test_preparing_changes_no_weight_that_matters(gpu):
    weight = quantized.by_block(torch.randn(128, 512) * torch.tensor([1, 30, 0.01, 4]).repeat_interleave(128))
    values, scales = plain_gemms.prepare(weight, is_grouped=False)
    got = (
        values.view(quantized.FP8).float() * scales.view(torch.float32) if len(scales) else values.view(torch.bfloat16)
    )
    exact = quantized.widened(weight.values, weight.scales)
    assert ((got - exact).abs() <= exact.abs().amax(1, keepdim=True) * 2**-17).all()


def test_a_row_of_zeros_gives_zeros(gpu):
    prepared = plain_gemms.prepare(quantized.by_block(torch.randn(128, 128)), is_grouped=False)
    assert not plain_gemms.linear(torch.zeros(2, 128).bfloat16(), *prepared).any()


@pytest.mark.parametrize("factor", [1, 1.5], ids=["powers of two", "other scales"])
def test_blackwell_gets_scales_by_row_where_they_are_the_same(factor, monkeypatch):
    tensors = {
        name: x.float() * factor if name.endswith("wo_b.scale") else x
        for name, x in random_checkpoint(CONFIG, 0, CPU).items()
    }
    (layer := V4Attention(CONFIG, 0)).load_checkpoint(tensors)
    expected = list(run(layer, 20, 1))
    monkeypatch.setattr(plain_gemms, "device_facts", lambda _: devices.describe("10.0"))
    layer.load_checkpoint(tensors)
    forms = [layer._fastest(name).scales.dtype for name in ("wq_a_and_wkv", "wq_b", "wo_a", "wo_b")]
    assert forms == [torch.float32, torch.int32, torch.int32, torch.int32 if factor == 1 else torch.float32]
    torch.testing.assert_close(list(run(layer, 20, 1)), expected, rtol=0, atol=0)
