"""`enable_v4` and `enable_dsa` in training mode, against the stock models."""

import copy
import inspect

import pytest
import torch

from attn_sparse_mla_v4._bench import training
from attn_sparse_mla_v4._bench.workloads import Shape
from attn_sparse_mla_v4.integrations.transformers import enable_dsa, enable_v4

transformers = pytest.importorskip("transformers")
from v4_models import REAL_HEADS, prompts, small_dsa_model, small_model  # noqa: E402

ADAPTED = ["q_b_proj", "kv_proj", "gate_proj", "o_b_proj", "kv_b_proj", "o_proj"]


@pytest.fixture(params=["v4", "deepseek_v32", "glm_moe_dsa"])
def family(request):
    """A stock model in training mode, and the function for it."""
    if request.param == "v4":
        return small_model().train(), enable_v4
    return small_dsa_model(request.param).train(), enable_dsa


def enabled(family, **options):
    family[1](ours := copy.deepcopy(family[0]), **options)
    return ours


def padded():
    torch.manual_seed(1)
    inputs = prompts(150, 0, 5, 0)
    inputs["attention_mask"][2, -9:] = 0
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] * inputs["attention_mask"].roll(1, 1) == 0, -100)
    return inputs | {"labels": labels}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_same(got, expected, limit=1e-4):
    assert got.keys() == expected.keys()
    for name, exact in expected.items():
        assert (got[name] - exact).norm() <= limit * exact.norm() + 1e-8, name


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
def test_every_gradient_of_a_padded_batch(family, checkpointing):
    stock, ours = family[0], enabled(family)
    if checkpointing:
        ours.activation_checkpointing_enable(checkpointing)
    got, expected = (gradients(model, model(**padded()).loss) for model in (ours, stock))
    assert any("self_attn" in name for name in got)
    assert_same(got, expected)


def test_lora(family):
    import peft

    targets = [
        name
        for name in ADAPTED
        if any(each.endswith(name) for each, _ in family[0].model.layers[1].self_attn.named_modules())
    ]
    config = peft.LoraConfig(
        target_modules=rf".*self_attn\.(compressor\.)?({'|'.join(targets)})", init_lora_weights=False
    )
    stock = peft.get_peft_model(family[0], config)
    ours = enabled((stock, family[1]))
    assert_same(*(gradients(model, model(**padded()).loss) for model in (ours, stock)))


@pytest.mark.parametrize("form", [None, "sparse", "dense"])
def test_packed_sequences_train_as_they_would_alone(family, form):
    lengths, ours = [19, 1, 135], enabled(family, indexer_loss=form)
    alone = enabled(family, indexer_loss=form) if form else family[0]
    sequences = [torch.randint(3, 64, (length,)) for length in lengths]
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collator([{"input_ids": each.tolist()} for each in sequences])
    packed = ours(**batch, use_cache=False, num_items_in_batch=152).loss
    apart = sum(alone(each[None], labels=each[None], num_items_in_batch=152).loss for each in sequences)
    torch.testing.assert_close(packed, apart)
    got, expected = gradients(ours, packed), gradients(alone, apart)
    assert_same(got, expected, 2e-4)


def test_autocast(family):
    """Every key is selected, so that rounding changes no choice."""
    for module in family[0].modules():
        if hasattr(module, "index_topk"):
            module.index_topk = 150
    stock, ours = family[0], enabled(family, indexer_loss="sparse", indexer_loss_weight=0)

    def error(model):
        with torch.autocast("cpu"):
            loss = model(**padded()).loss
        got = gradients(model, loss)
        return torch.cat([(got[name] - x).flatten() for name, x in exact.items() if "self_attn" in name]).norm()

    exact = gradients(stock, stock(**padded()).loss)
    assert error(ours) < 2 * error(stock)


@pytest.mark.parametrize("form", ["sparse", "dense"])
def test_the_indexers_loss_reaches_only_the_indexers(family, form):
    plain, ours = enabled(family), enabled(family, indexer_loss=form, indexer_loss_weight=0.5)
    assert inspect.signature(ours.forward) == inspect.signature(plain.forward)
    output, without = ours(**padded()), plain(**padded())
    assert output.indexer_loss > 0
    torch.testing.assert_close(output.loss, without.loss + 0.5 * output.indexer_loss)
    got = gradients(ours, output.loss)
    assert_same({name: x for name, x in got.items() if "indexer" not in name}, gradients(plain, without.loss))
    assert all(got[name].any() for name, _ in ours.named_parameters() if "indexer" in name)

    ours.activation_checkpointing_enable()
    assert_same(gradients(ours, ours(**padded()).loss), got)
    family[1](ours)
    assert "indexer_loss" not in ours(**padded())


@pytest.mark.parametrize("form", ["sparse", "dense"])
def test_the_indexers_loss_ignores_padding(family, form):
    ours, inputs = enabled(family, indexer_loss=form), padded()
    rows = [ids[mask.bool()][None] for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
    expected = sum(ours(ids).indexer_loss * ids.numel() for ids in rows) / inputs["attention_mask"].sum()
    torch.testing.assert_close(ours(**inputs).indexer_loss, expected)


def test_v4_trains_with_a_selection_in_fp8():
    stock = small_model(**REAL_HEADS, index_topk=150).train()
    ours = enabled((stock, enable_v4), quantize=True)
    assert_same(*(gradients(model, model(**padded()).loss) for model in (ours, stock)))


def test_what_would_lose_a_gradient_raises(family):
    with pytest.raises(ValueError, match="indexer_loss is True; it takes 'sparse', 'dense' or None"):
        enabled(family, indexer_loss=True)
    ours = enabled(family, indexer_loss="sparse")
    with pytest.raises(ValueError, match="return_dict is False"):
        ours(**padded(), return_dict=False)
    with pytest.raises(ValueError, match="a part of the model was called by itself"):
        ours.model(padded()["input_ids"])
    ours.activation_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="reentrant checkpointing would lose"):
        ours(**padded())
    ours.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(ValueError, match=r"attention_dropout is 0\.1"):
        ours(**padded())


def test_v4_refuses_a_cache_that_training_left_empty_and_positions_that_jump():
    ours, ids = enabled((small_model().train(), enable_v4)), prompts(6, 0)["input_ids"]
    cache = ours(ids).cache
    with pytest.raises(ValueError, match="cache comes from a call with gradients"):
        ours.eval()(ids, cache=cache)
    with pytest.raises(ValueError, match="position_ids has 5 at token 2 of row 0; it takes 2"):
        ours.train()(ids, torch.ones_like(ids), torch.tensor([[0, 1, 5, 6, 7, 8]]))


def test_what_the_backward_keeps_grows_with_the_length_and_v4_builds_no_square_mask(family):
    ours, kept, masks = enabled(family, indexer_loss="sparse"), {}, []
    attention = ours.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True)
    for length in (256, 512, 1024):
        sizes, ids = [], prompts(length, 0)["input_ids"]
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()), lambda x: x):
            ours(ids, labels=ids)
        kept[length] = sum(sizes)
    assert kept[1024] - kept[512] < 2.05 * (kept[512] - kept[256])
    last = masks[-1].values() if isinstance(masks[-1], dict) else [masks[-1]]
    assert all(mask.numel() <= 1025 for mask in last)


def test_the_benchmarks_contenders_are_right():
    cpu, shape = torch.device("cpu"), Shape(heads=2, topk=40, keys=128, tokens=16)
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "o_groups": 1, "q_lora_rank": 64, "o_lora_rank": 64}
    for race in (
        *(training.backward_race(shape, flag, None, cpu) for flag in (False, True)),
        *(training.loss_race(shape, flag, None, cpu) for flag in (False, True)),
        training.layer_race(transformers, 24, cpu, **sizes, index_topk=4),
    ):
        assert all(race.error(name, run()) < race.error_limit for name, run in race.contenders.items()), race.label
