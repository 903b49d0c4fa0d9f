"""`enable_dsa` against the stock models."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attn_sparse_mla_v4._bench import dsa
from attn_sparse_mla_v4._ops import select_entries
from attn_sparse_mla_v4.integrations import _dsa
from attn_sparse_mla_v4.integrations.transformers import enable_dsa

transformers = pytest.importorskip("transformers")
from v4_models import REAL_LATENTS, prompts, small_dsa_model  # noqa: E402

YARN = {
    "rope_type": "yarn",
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale_all_dim": 1.0,
    "mscale": 1.0,
    "rope_theta": 1e4,
}


@pytest.fixture(params=["deepseek_v32", "glm_moe_dsa"])
def pair(request):
    def stock_and_ours(quantize=False, **changes):
        stock = small_dsa_model(request.param, **changes)
        enable_dsa(ours := copy.deepcopy(stock), quantize=quantize)
        return stock, ours

    return stock_and_ours


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "changes", [{}, REAL_LATENTS, {"rope_parameters": YARN}, {"index_topk": 200}, {"attention_bias": True}], ids=str
)
def test_logits_match_with_padding_anywhere(pair, changes, monkeypatch):
    monkeypatch.setattr(_dsa, "CHUNK", 40)
    (stock, ours), inputs = pair(**changes), prompts(101, 0, 5, 99)
    inputs["attention_mask"][0, -9:] = inputs["attention_mask"][1, 30:47] = 0
    is_real = inputs["attention_mask"].bool()
    assert_same(ours(**inputs).logits[is_real], stock(**inputs).logits[is_real])
    assert ours.state_dict().keys() == stock.state_dict().keys()


def test_packed_sequences_do_not_see_each_other(pair, monkeypatch):
    monkeypatch.setattr(_dsa, "CHUNK", 16)
    (stock, ours), ids, lengths = pair(), prompts(70, 0)["input_ids"], [30, 1, 39]
    offsets, positions = torch.tensor([0, 30, 31, 70]).int(), torch.cat([torch.arange(n) for n in lengths])[None]
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 39, "max_length_k": 39}
    got = ours(ids, position_ids=positions, use_cache=False, **packing).logits
    assert_same(got, torch.cat([stock(each).logits for each in ids.split(lengths, dim=1)], dim=1))


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 7}, {"use_cache": False}, {"num_beams": 3}],
    ids=str,
)
def test_generation(pair, options):
    (stock, ours), inputs = pair(), prompts(30, 0, 22)
    inputs |= {"max_new_tokens": 12, "min_new_tokens": 12, "pad_token_id": 0, "return_dict_in_generate": True}
    got, expected = (model.generate(**inputs, **options, output_logits=True) for model in (ours, stock))
    assert torch.equal(got.sequences, expected.sequences)
    assert_same(got.logits, expected.logits)


def test_assisted_decoding(pair):
    (stock, ours), inputs = pair(), prompts(40, 0) | {"max_new_tokens": 20, "min_new_tokens": 20, "pad_token_id": 0}
    assert torch.equal(ours.generate(**inputs, assistant_model=pair(index_topk=5)[1]), stock.generate(**inputs))


@torch.no_grad()
def test_it_continues_the_stock_models_cache(pair):
    (stock, ours), ids = pair(), prompts(50, 0)["input_ids"]
    cache = stock(ids[:, :31], use_cache=True).cache
    assert_same(ours(ids[:, 31:], cache=cache).logits, stock(ids).logits[:, 31:])


@torch.no_grad()
def test_scores_in_fp8_select_nearly_the_same_tokens(pair):
    chosen, ids = [], prompts(200, 0)["input_ids"]
    for model in pair(quantize=True, index_topk=40):
        model.model.layers[0].self_attn.indexer.register_forward_hook(lambda *call: chosen.append(call[2][0, 40:]))
        model(ids)
    assert 0.95 < (chosen[0][:, :, None] == chosen[1][:, None]).any(2).float().mean() < 1


def test_adapters_take_part_and_a_backward_raises(pair):
    import peft

    targets = ["q_b_proj", "kv_b_proj", "o_proj", "wk"]
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_bias=True)
    with pytest.warns(match="lora_bias"):
        stock, inputs = peft.get_peft_model(pair()[0], config).eval(), prompts(20, 0)
    enable_dsa(ours := copy.deepcopy(stock))
    assert_same(logits := ours(**inputs).logits, stock(**inputs).logits)
    with pytest.raises(RuntimeError, match="enable_dsa has no backward"):
        logits.sum().backward()


@torch.no_grad()
def test_under_autocast_it_is_as_close_as_the_stock_model(pair):
    (stock, ours), inputs = pair(index_topk=100), prompts(150, 0)
    exact = stock(**inputs).logits
    with torch.autocast("cpu", torch.bfloat16):
        errors = [(model(**inputs).logits - exact).norm(dim=2).median() for model in (ours, stock)]
    assert errors[0] <= 1.5 * errors[1]


@torch.no_grad()
def test_no_tensor_grows_with_the_square_of_the_length(pair, monkeypatch):
    monkeypatch.setattr(select_entries, "MAX_WORKSPACE", 2**20)

    def largest(model, tokens):
        sizes = []

        class Allocations(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                sizes.append(getattr(result := function(*args, **(kwargs or {})), "nbytes", 0))
                return result

        with Allocations():
            model(prompts(tokens, 0)["input_ids"])
        return max(sizes)

    stock, ours = pair()
    assert largest(stock, 1024) == 4 * largest(stock, 512)
    assert largest(ours, 1024) <= min(2 * largest(ours, 512), largest(stock, 1024) / 50)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_attentions": True}, "output_attentions is True; enable_dsa does not"),
        ({"is_causal": False}, "is_causal is False"),
        ({"cu_seq_lens_k": torch.tensor([0, 3])}, "cu_seq_lens_k is"),
        ({"attention_mask": {"indexed_attention": torch.zeros(1, 1, 3, 3)}}, "enable_dsa takes a 2-D mask of padding"),
    ],
)
def test_what_it_does_not_implement_raises(pair, options, message):
    with pytest.raises(ValueError, match=message):
        pair()[1](**prompts(3, 0) | options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"kv_lora_rank": 528}, "kv_lora_rank is 528; it takes up to 512"), ({"index_head_dim": 24}, "multiple of 16")],
)
def test_bad_input_leaves_the_model_as_it_was(changes, message):
    with pytest.raises(ValueError, match="model is a Linear, which has no DeepseekV32Attention or GlmMoeDsaAttention"):
        enable_dsa(torch.nn.Linear(1, 1))
    model = small_dsa_model("deepseek_v32", **changes)
    with pytest.raises(ValueError, match=message):
        enable_dsa(model, quantize=True)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa"])
def test_the_benchmarks_contenders_are_right(kind):
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2)
    race = dsa.race(
        transformers, kind, 24, torch.device("cpu"), hidden_size=256, q_lora_rank=64, index_topk=16, **heads
    )
    assert all(race.error(name, run()) < race.error_limit for name, run in race.contenders.items())
