"""transformers models with our attention and with SDPA."""

import pytest
import torch

from attn_core import attention, masks, use_backend
from attn_sm120_fwd.integrations import transformers as integration
from attn_sm120_fwd.integrations._lazy_mask import LazyMask
from attn_sm120_fwd.integrations.transformers import register

transformers = pytest.importorskip("transformers")
from tiny_models import generated, logits, tiny_model  # noqa: E402

GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}


def results(model, implementation, inputs):
    """The logits of real tokens under left padding and under 4D masks, and greedy tokens from both kinds of cache."""
    model.set_attn_implementation(implementation)
    ids, is_real = inputs["input_ids"], inputs["attention_mask"].bool()
    visible = torch.ones(len(ids), 1, ids.shape[1], ids.shape[1], dtype=torch.bool, device=ids.device).tril()
    visible[..., 3:, 1] = False
    additive = torch.zeros_like(visible, dtype=model.dtype).masked_fill(~visible, torch.finfo(model.dtype).min)
    with torch.no_grad():
        logits = [model(**inputs).logits[is_real]]
        logits += [model(ids, attention_mask=mask).logits.flatten(0, 1) for mask in (visible, additive)]
        static = model.generate(ids[:1], **GREEDY, cache_implementation="static", disable_compile=True)
        return torch.cat(logits).float(), torch.cat([model.generate(**inputs, **GREEDY), static])


def test_a_pretrained_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    inputs = tokenizer(["The quick brown fox jumps over the", "Paris is"], padding=True, return_tensors="pt")
    (got, tokens), (expected_logits, expected_tokens) = (results(model, each, inputs) for each in (register(), "sdpa"))
    torch.testing.assert_close(got, expected_logits, rtol=1e-5, atol=1e-3)
    assert torch.equal(tokens, expected_tokens)


SMALL = {"vocab_size": 99, "num_hidden_layers": 2, "intermediate_size": 64}


@pytest.mark.parametrize("kind", ["Gemma2", "GptOss"])
def test_windows_caps_sinks_and_biases_against_eager_attention(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4}
    extras = {"attn_logit_softcapping": 0.01} if kind == "Gemma2" else {"num_local_experts": 4}
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{kind}Config")(**SMALL, **sizes, **extras)
    ).eval()
    ids, outputs = torch.randint(99, (2, 11)), []
    for implementation in (register(), "eager"):
        model.set_attn_implementation(implementation)
        outputs.append(
            [model(ids, attention_mask=mask).logits for mask in (None, torch.arange(121.0).view(1, 1, 11, 11) % 3)]
        )
    torch.testing.assert_close(*outputs)


@pytest.mark.gpu
def test_locate_anythings_head_shape_on_a_gpu():
    torch.manual_seed(0)
    config = transformers.Qwen2Config(**SMALL, hidden_size=2048, num_attention_heads=16, num_key_value_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().cuda()
    is_real = torch.arange(300) >= torch.tensor([[0], [77]])
    inputs = {"input_ids": torch.randint(1, 99, (2, 300)).cuda(), "attention_mask": is_real.long().cuda()}
    exact, _ = results(model, "sdpa", inputs)
    theirs, expected_tokens = results(model.half(), "sdpa", inputs)
    with use_backend("sm120.mma"):
        ours, tokens = results(model, register(), inputs)
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()
    assert torch.equal(tokens, expected_tokens)


# One of each way in which transformers' models use their mask.
@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        *(
            (name, "CausalLM")
            for name in ("deepseek_v4", "deepseek_v32", "bloom", "gpt2", "gemma3_text", "inkling_text")
        ),
        ("modernbert", "MaskedLM"),
        ("t5", "Seq2SeqLM"),
        ("paligemma", "ImageTextToText"),
    ],
)
def test_an_architecture_gives_its_eager_result(model_type, kind):
    ours, eager = (
        tiny_model(model_type, getattr(transformers, f"AutoModelFor{kind}"), x) for x in (register(), "eager")
    )
    torch.testing.assert_close(logits(ours), logits(eager), rtol=1e-4, atol=1e-4)
    if ours.can_generate():
        torch.testing.assert_close(generated(ours), generated(eager), rtol=1e-4, atol=1e-4)


def test_an_encoder_keeps_its_causal_mask():
    """Its layers say that they are not causal, so transformers' own SDPA mode loses the mask."""
    config = transformers.Aimv2TextConfig(**SMALL, hidden_size=32, num_attention_heads=4)
    model, ids, outputs = transformers.Aimv2TextModel(config).eval(), torch.arange(3, 9)[None], []
    for implementation in (register(), "eager"):
        model.set_attn_implementation(implementation)
        outputs.append(model(ids, attention_mask=torch.ones_like(ids)).last_hidden_state)
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("padding", ["none", "left", "right", "gaps"])
@pytest.mark.parametrize("kind", ["Mistral", "ModernBert"])
def test_padding_and_windows_arrive_as_lengths_and_flags(kind, padding, monkeypatch):
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    window = {"sliding_window": 4, "num_key_value_heads": 2} if kind == "Mistral" else {"local_attention": 4, **tokens}
    config = getattr(transformers, f"{kind}Config")(**SMALL, hidden_size=32, num_attention_heads=4, **window)
    model, ids, is_real = (
        transformers.AutoModel.from_config(config).eval(),
        torch.randint(99, (2, 11)),
        torch.ones(2, 11),
    )
    is_real[1, {"none": [], "left": [0, 1], "right": [9, 10], "gaps": [3]}[padding]] = 0
    given = []
    monkeypatch.setattr(integration, "attention", lambda *qkv, **x: given.append(x) or attention(*qkv, **x))
    outputs = []
    for implementation in (register(), "sdpa"):
        model.set_attn_implementation(implementation)
        outputs.append(model(ids, attention_mask=is_real).last_hidden_state)
    torch.testing.assert_close(*outputs)
    wanted = {"none": type(None), "gaps": torch.Tensor}.get(padding, masks.Prepared)
    assert {type(each.get("mask")) for each in given} == {wanted}
    assert padding == "gaps" or given[-1]["window"][0] > 0


def test_a_lazy_mask_is_a_tensor_to_whatever_uses_it():
    mask = LazyMask(torch.tensor([0, 1, 4]).int().view(1, 1, 3, 1).expand(1, 1, 3, 2), (1, 1, 2, 4), (1, 0), True)
    assert mask.to("cpu") is mask
    assert integration._visible(mask, None, 1, 2, 4)[0]["causal"]
    assert mask[0, 0].tolist() == [[False, True, True, False], [False, False, True, True]]
    mask[..., 0] = True
    assert integration._visible(mask, None, 1, 2, 4)[0]["mask"][0, 0, :, 0].all()


def test_layers_that_are_compiled_by_themselves_take_padding():
    model, ids = tiny_model("llama", transformers.AutoModelForCausalLM, register()), torch.arange(3, 15).view(2, 6)
    inputs = {"input_ids": ids, "attention_mask": (ids > 4).long(), "labels": ids, "use_cache": False}
    exact = torch.autograd.grad(model(**inputs).loss, model.get_input_embeddings().weight)
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(model(**inputs).loss, model.get_input_embeddings().weight), exact)


def test_no_keyword_is_swallowed():
    model, ids = tiny_model("llama", transformers.AutoModelForCausalLM, register()), torch.arange(3, 9)[None]
    for name, value in (("output_attentions", True), ("head_mask", torch.ones(4)), ("block_indices", ids), ("new", 1)):
        with pytest.raises(ValueError, match=f"{name} is .* takes only None"):
            model(ids, **{name: value})
    packing = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 2, 6]))
    with pytest.raises(ValueError, match="the mask lets those sequences see each other"):
        model(ids, **packing)
    packed = model(ids, **packing, position_ids=torch.tensor([[0, 1, 0, 1, 2, 3]]), use_cache=False).logits
    torch.testing.assert_close(packed[:, 2:], model(ids[:, 2:]).logits)


def test_a_model_compiles_as_one_graph():
    model, ids = tiny_model("llama", transformers.AutoModelForCausalLM, register()), torch.arange(3, 9)[None]
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(ids).logits, model(ids).logits)
