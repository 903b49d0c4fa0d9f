"""`install()` with the real FlashAttention packages, and with the libraries that look for them."""

import ast
import inspect

import libraries
import pytest

from attn_sm120_fwd.compat import flash_attn, flash_attn_cute

WITH_THEIR_USERS = """
from attn_sm120_fwd.compat import flash_attn as two, flash_attn_cute as four, magi
for module in ({order}, magi):
    module.install()

import importlib.metadata, importlib.util
import diffusers.models.attention_dispatch, peft, transformers.modeling_flash_attention_utils
from flash_attn import flash_attn_varlen_kvpacked_func, flash_attn_with_kvcache
from flash_attn.bert_padding import pad_input, unpad_input
from flash_attn.cute.interface import flash_attn_func
from flash_attn.flash_attn_interface import flash_attn_qkvpacked_func
from flash_attn.layers.rotary import apply_rotary_emb
from magi_attention.api import flex_flash_attn_func

assert flash_attn_with_kvcache is two.flash_attn_with_kvcache and flash_attn_func is four.flash_attn_func
assert flex_flash_attn_func is magi.flex_flash_attn_func
assert importlib.util.find_spec("flash_attn.cute") and importlib.metadata.version("flash_attn") == "2.8.3"
"""


@pytest.mark.parametrize("order", ["two, four", "four, two"])
def test_transformers_diffusers_and_peft_import_afterwards(order):
    libraries.run(WITH_THEIR_USERS.format(order=order))


def test_transformers_flash_attention_2():
    program = """
    from unittest import mock
    import torch, transformers
    from tiny_models import generated, logits, tiny_model

    # transformers takes FlashAttention for absent wherever there is no GPU.
    mock.patch("transformers.utils.import_utils.is_torch_cuda_available", return_value=True).start()
    assert transformers.utils.is_flash_attn_2_available()
    ours, eager = (tiny_model("mistral", transformers.AutoModelForCausalLM, x) for x in ("flash_attention_2", "eager"))
    assert ours.config._attn_implementation == "flash_attention_2"
    torch.testing.assert_close((logits(ours), generated(ours)), (logits(eager), generated(eager)), rtol=0, atol=1e-4)
    """
    libraries.run(program, ATTN_REPLACE="flash_attn")


def test_beside_the_real_package_its_helpers_stay_and_agree_with_ours():
    program = """
    import torch
    from libraries import stub
    stub("flash_attn_2_cuda")
    import flash_attn
    from flash_attn import bert_padding
    from flash_attn.layers import rotary
    from attn_sm120_fwd.compat.flash_attn import bert_padding as our_padding, rotary as our_rotary

    assert "attn_sm120_fwd" in flash_attn.flash_attn_func.__module__
    assert bert_padding.unpad_input.__module__ == "flash_attn.bert_padding"
    x, is_real, angles = torch.randn(2, 5, 3, 16), torch.rand(2, 5) < 0.7, torch.randn(5, 4)
    packed = bert_padding.unpad_input(x, is_real)
    torch.testing.assert_close(our_padding.unpad_input(x, is_real), packed)
    torch.testing.assert_close(our_padding.pad_input(*packed[:2], 2, 5), bert_padding.pad_input(*packed[:2], 2, 5))
    for interleaved in (False, True):
        arguments = x, angles.cos(), angles.sin(), interleaved
        torch.testing.assert_close(our_rotary.apply_rotary_emb(*arguments), rotary.apply_rotary_emb_torch(*arguments))
    tables = [each.RotaryEmbedding(8, scale_base=512) for each in (our_rotary, rotary)]
    for each in tables:
        each._update_cos_sin_cache(9, x.device, x.dtype)
    torch.testing.assert_close(*([each._cos_cached, each._sin_k_cached] for each in tables))
    """
    libraries.run(program, "flash-attn", ATTN_REPLACE="flash_attn")


@pytest.mark.parametrize(
    ("library", "file", "ours", "names"),
    [
        ("flash-attn", "flash_attn_interface.py", flash_attn, ("func", "varlen_func", "with_kvcache")),
        ("flash-attn-4", "cute/interface.py", flash_attn_cute, ("func", "varlen_func")),
    ],
)
def test_the_parameters_are_the_librarys_in_its_order(library, file, ours, names):
    tree = ast.parse((libraries.folder(library) / "flash_attn" / file).read_text())
    theirs = {each.name: each.args for each in tree.body if isinstance(each, ast.FunctionDef)}
    for name in (f"flash_attn_{each}" for each in names):
        expected = [each.arg for each in (*theirs[name].args, *theirs[name].kwonlyargs)]
        assert list(inspect.signature(getattr(ours, name)).parameters) == expected
