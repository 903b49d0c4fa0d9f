import copy
from unittest import mock

import pytest
import torch

from attn_sparse_mla_v4.integrations import _v4, _v4_cache, _v4_inputs
from attn_sparse_mla_v4.integrations.transformers import enable_v4

transformers = pytest.importorskip("transformers")
from v4_models import REAL_HEADS, prompts, small_model  # noqa: E402


def stock_and_ours(quantize=False, **changes):
    stock = small_model(**changes)
    enable_v4(ours := copy.deepcopy(stock), quantize=quantize)
    return stock, ours


@pytest.mark.parametrize(
    "changes", [{}, REAL_HEADS, {"compress_ratios": [0, 0, 0]}, {"rope_parameters": None}], ids=str
)
def test_logits_match_the_stock_model(changes, monkeypatch):
    monkeypatch.setattr(_v4_cache, "CHUNK", 200)
    (stock, ours), inputs = stock_and_ours(**changes), prompts(301, 0, 5, 299)
    inputs["attention_mask"][0, -9:] = 0
    is_real = inputs["attention_mask"].bool()
    torch.testing.assert_close(ours(**inputs).logits[is_real], stock(**inputs).logits[is_real], rtol=0, atol=1e-4)
    assert ours.state_dict().keys() == stock.state_dict().keys()


def test_greedy_generation_of_a_left_padded_batch_that_outgrows_its_pages():
    (stock, ours), inputs = stock_and_ours(), prompts(200, 0, 77)
    options = {"max_new_tokens": 70, "min_new_tokens": 70, "do_sample": False, "pad_token_id": 0}
    got, expected = (
        model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True) for model in (ours, stock)
    )
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=0, atol=1e-4)


def test_a_copied_cache_continues_by_itself():
    (stock, ours), ids = stock_and_ours(), prompts(60, 0)["input_ids"]
    cache = ours(ids[:, :41], use_cache=True).cache
    ours(ids[:, :15], cache=copy.deepcopy(cache))
    torch.testing.assert_close(ours(ids[:, 41:], cache=cache).logits, stock(ids).logits[:, 41:], rtol=0, atol=1e-4)


def test_quantised_attention_is_close_where_everything_is_selected():
    stock, ours = stock_and_ours(quantize=True, **REAL_HEADS, index_topk=80)
    inputs = prompts(300, 0)
    got, expected = ours(**inputs).logits, stock(**inputs).logits
    assert 1e-3 < (got - expected).norm() / expected.norm() < 0.05


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=str)
def test_beam_search_across_the_end_of_a_page(options):
    (stock, ours), inputs = stock_and_ours(), prompts(250, 0, 31)
    inputs |= {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 14, "min_new_tokens": 14, "pad_token_id": 0}
    inputs |= {"return_dict_in_generate": True, "output_scores": True}
    got, expected = ours.generate(**inputs, **options), stock.generate(**inputs)
    assert torch.equal(got.sequences, expected.sequences)
    assert expected.beam_indices.diff().count_nonzero() > 6
    torch.testing.assert_close(got.sequences_scores, expected.sequences_scores, rtol=0, atol=1e-4)


@torch.no_grad()
def test_rows_that_are_repeated_and_dropped():
    (stock, ours), ids = stock_and_ours(), prompts(60, 0, 0, 0, 0)["input_ids"]
    ids[:, :41] = ids[[0, 0, 1, 1], :41]
    expected, cache = stock(ids).logits, ours(ids[::2, :41], use_cache=True).cache
    cache.batch_repeat_interleave(2)
    torch.testing.assert_close(ours(ids[:, 41:50], cache=cache).logits, expected[:, 41:50], rtol=0, atol=1e-4)
    cache.batch_select_indices(kept := torch.tensor([3, 1]))
    torch.testing.assert_close(ours(ids[kept, 50:], cache=cache).logits, expected[kept, 50:], rtol=0, atol=1e-4)


@pytest.mark.parametrize("helper", ["model", "lookup"])
def test_assisted_decoding_gives_the_greedy_tokens_beyond_the_first_allocation(helper):
    (stock, ours), inputs = stock_and_ours(), prompts(200, 0)
    inputs |= {"max_new_tokens": 70, "min_new_tokens": 70, "pad_token_id": 0}
    inputs |= {"return_dict_in_generate": True, "output_logits": True}
    assistant = stock_and_ours(index_topk=3)[1]
    assistant.generation_config.update(num_assistant_tokens=7, assistant_confidence_threshold=0)
    options = {"assistant_model": assistant} if helper == "model" else {"prompt_lookup_num_tokens": 9}
    with mock.patch.object(_v4_cache, "_cropped", wraps=_v4_cache._cropped) as cropped:
        got, expected = ours.generate(**inputs, **options), stock.generate(**inputs)
    assert cropped.call_count > 9
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=0, atol=1e-4)


@torch.no_grad()
def test_a_crop_reaches_back_across_a_new_allocation_but_no_further_than_it_can():
    (stock, ours), ids = stock_and_ours(), prompts(330, 0)["input_ids"]
    expected, cache = stock(ids).logits, ours(ids[:, :200], use_cache=True).cache
    cache.activate_past_recording()
    for first in (200, 230, 250):
        ours(ids[:, first : first + (30 if first == 200 else 20)], cache=cache)
    cache.crop(-60)
    torch.testing.assert_close(ours(ids[:, 210:270], cache=cache).logits, expected[:, 210:270], rtol=0, atol=1e-4)
    ours(ids[:, 270:], cache=cache)
    cache.crop(-65)
    with pytest.raises(ValueError, match="cropped from 330 tokens to 265; enable_v4 can forget up to 64"):
        ours(ids[:, 265:266], cache=cache)


@torch.no_grad()
def test_batched_turns_of_unequal_length_give_each_row_what_it_gets_alone():
    (stock, ours), turns = stock_and_ours(), [prompts(140, 0, 77), prompts(30, 21, 0), prompts(9, 9, 2)]
    cache, mask, logits = None, torch.zeros(2, 0, dtype=torch.long), []
    for turn in turns:
        mask = torch.cat([mask, turn["attention_mask"]], dim=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -turn["input_ids"].shape[1] :]
        result = ours(turn["input_ids"], attention_mask=mask, position_ids=positions, cache=cache, use_cache=True)
        cache = result.cache
        logits.append(result.logits)
    ids = torch.cat([turn["input_ids"] for turn in turns], dim=1)
    for row, is_real in enumerate(mask.bool()):
        alone = stock(ids[row, is_real][None]).logits[0]
        torch.testing.assert_close(torch.cat(logits, dim=1)[row, is_real], alone, rtol=0, atol=1e-4)


@torch.no_grad()
def test_only_the_first_layer_reads_the_masks_and_it_does_so_in_every_call():
    ours, ids = stock_and_ours()[1], prompts(12, 0)["input_ids"]
    given = {"sliding_attention": additive(WINDOW), "compression": COUNTS}
    with mock.patch.object(_v4_inputs, "real_tokens", wraps=_v4_inputs.real_tokens) as read:
        ours(ids, attention_mask=given)
    assert read.call_count == 1
    given["sliding_attention"].zero_()
    with pytest.raises(ValueError, match="enable_v4 takes only padding"):
        ours(ids, attention_mask=given)


def test_a_cache_of_the_stock_model_is_refused():
    (stock, ours), ids = stock_and_ours(), prompts(9, 0)["input_ids"]
    with pytest.raises(ValueError, match="cache has 9 tokens, of which enable_v4 saw 0"):
        ours(ids, cache=stock(ids, use_cache=True).cache)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_mask": torch.tensor([[1, 0, 1]]), "position_ids": torch.arange(3)[None]}, "has 2 at token 2"),
        ({"position_ids": torch.tensor([[0, 1, 5]])}, "position_ids has 5 at token 2 of row 0; it takes 2"),
    ],
)
def test_positions_that_do_not_count_the_tokens_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        stock_and_ours()[1](**{**prompts(3, 0), **changes})


def test_bad_input_leaves_the_model_as_it_was():
    with pytest.raises(ValueError, match="model is a Linear, which has no DeepseekV4Attention"):
        enable_v4(torch.nn.Linear(1, 1))
    model = small_model()
    with pytest.raises(ValueError, match=r"quantize is True, which takes .* not \(32, 8, 16\)"):
        enable_v4(model, quantize=True)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_backward_through_it_raises_with_adapters_in_evaluation_mode():
    import peft

    config = peft.LoraConfig(target_modules=["q_b_proj", "kv_proj", "o_b_proj"], init_lora_weights=False)
    stock, inputs = peft.get_peft_model(small_model(), config).eval(), prompts(20, 0)
    enable_v4(ours := copy.deepcopy(stock))
    logits = ours(**inputs).logits
    torch.testing.assert_close(logits, stock(**inputs).logits, rtol=0, atol=1e-4)
    with pytest.raises(RuntimeError, match="enable_v4 has no backward"):
        logits.sum().backward()


def additive(visible):
    return torch.zeros(visible.shape).masked_fill(~visible, torch.finfo(torch.float32).min)[None, None]


WINDOW = torch.ones(12, 12, dtype=torch.bool).tril().triu(-7)
COUNTS = torch.arange(13)[None]


@pytest.mark.parametrize(
    "mask",
    [
        additive(WINDOW.triu(-2)),
        additive(WINDOW.tril(-1)),
        additive(WINDOW | WINDOW.T),
        additive(WINDOW) + torch.rand(12, 12).tril(-1),
        torch.cat([additive(WINDOW)] * 3 + [additive(WINDOW.triu(-2))], dim=1),
        WINDOW[None, None],
    ],
)
def test_a_mask_that_is_more_than_padding_is_refused(mask):
    ids = prompts(12, 0)["input_ids"]
    with pytest.raises(ValueError, match=r"attention_mask .*; enable_v4 takes"):
        stock_and_ours(compress_ratios=[0, 0, 0])[1](ids, attention_mask=mask)
    with pytest.raises(ValueError, match=r"attention_mask .*; enable_v4 takes"):
        stock_and_ours()[1](ids, attention_mask={"sliding_attention": mask, "compression": COUNTS})


def test_prepared_masks_are_taken_if_they_agree():
    (stock, ours), ids = stock_and_ours(), prompts(12, 0)["input_ids"]
    given = {"sliding_attention": additive(WINDOW), "compression": COUNTS}
    torch.testing.assert_close(ours(ids, attention_mask=given).logits, stock(ids).logits, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="gives the compressors other padding"):
        ours(ids, attention_mask=given | {"compression": (COUNTS - 2).clamp(min=0)}, position_ids=COUNTS[:, :12])


@pytest.mark.parametrize("tokens", [3, 20])
@pytest.mark.parametrize(
    "options", [{"cache_implementation": "static"}, {"prefill_chunk_size": 7}, {"use_cache": False}]
)
def test_other_caches(tokens, options):
    (stock, ours), inputs = stock_and_ours(), prompts(tokens, 0, 2)
    inputs |= {"max_new_tokens": 9, "min_new_tokens": 9, "pad_token_id": 0, "return_dict_in_generate": True}
    got, expected = ours.generate(**inputs, **options, output_logits=True), stock.generate(**inputs, output_logits=True)
    torch.testing.assert_close(got.logits, expected.logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_attentions": True}, "output_attentions is True"),
        ({"cu_seq_lens_q": torch.tensor([0, 1, 3])}, "cu_seq_lens_q is"),
        ({"is_causal": False}, "is_causal is False"),
    ],
)
def test_no_keyword_is_swallowed(options, message):
    with pytest.raises(ValueError, match=message):
        stock_and_ours()[1](**prompts(3, 0), **options)


@torch.no_grad()
def test_under_autocast_it_is_as_close_as_the_stock_model():
    (stock, ours), inputs = stock_and_ours(index_topk=40), prompts(150, 0)
    exact = stock(**inputs).logits
    with torch.autocast("cpu", torch.bfloat16):
        errors = [(model(**inputs).logits - exact).norm(dim=2).median() for model in (ours, stock)]
    assert errors[0] <= 1.5 * errors[1]


@torch.no_grad()
def test_the_compressors_projections_are_not_rounded():
    module, x = small_model().bfloat16().model.layers[1].self_attn, torch.randn(9, 64).bfloat16()
    values, *_ = _v4._weights(module, 4, "cpu").dense(x)
    torch.testing.assert_close(values, x.float() @ module.compressor.kv_proj.weight.float().T)
