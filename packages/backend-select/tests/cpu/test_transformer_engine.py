"""The truth table of TransformerEngine's choice, and the correction of an installed one."""

import enum
import importlib
import os
import random
import sys
from types import SimpleNamespace

import libraries
import pytest
import torch
from packaging.version import Version

from attn_backend_select.compat import transformer_engine
from attn_backend_select.compat.transformer_engine import AttentionParams, get_attention_backend
from attn_core._dispatch import devices

FA2, FA3, FA4 = "flash-attn==2.8.3", "flash-attn-3==3.0.0", "flash-attn-4==4.0.0b43"
UTILS = "transformer_engine.pytorch.attention.dot_product_attention.utils"
DROPOUT, THD = {"attention_dropout": 0.1}, {"qkv_layout": "thd_thd_thd", "attention_dropout": 0.1}

# Row, GPUs, head dim, other parameters, whether cuDNN is available, and the right backend.
ROWS = [
    (1, "10.3", 256, {}, False, "2"),
    (2, "10.3", 224, {}, False, "2"),
    (3, "10.3", 192, {"head_dim_v": 256}, False, "2"),
    (4, "10.3", 192, {}, False, "2"),
    (5, "10.3", 264, {}, False, "unfused"),
    (6, "10.3", 252, {}, False, "unfused"),
    (7, "10.0", 256, {}, False, "2"),
    (8, "8.0 9.0 10.0", 256, DROPOUT, False, "2"),
    (9, "12.0", 256, DROPOUT, False, "unfused"),
    (10, "8.6 8.9 12.1", 256, DROPOUT, False, "unfused"),
    (11, "12.0", 256, {}, False, "2"),
    (12, "8.6 8.9 12.1", 256, {}, False, "2"),
    (13, "8.7 11.0", 256, {}, False, "2"),
    (13, "8.7 11.0", 256, DROPOUT, False, "2"),
    (14, "10.3 10.0", 128, THD, True, "2"),
    (14, "9.0", 128, THD, True, "fused"),
    (15, "8.0", 128, {}, True, "2"),
    (15, "9.0 10.0 12.1", 128, {}, True, "fused"),
    (16, "9.0", 128, {"attn_mask_type": "causal", "max_seqlen_q": 4}, False, "unfused"),
    (17, "10.3", 256, THD, False, "2"),
    (17, "10.3", 256, THD, True, "2"),
    (19, "12.0 12.1", 256, {**DROPOUT, "is_training": False}, False, "2"),
]
rows = pytest.mark.parametrize(("row", "gpus", "width", "changes", "has_fused", "wanted"), ROWS)


def params(width=128, **changes):
    return AttentionParams(**{"qkv_layout": "bshd_bshd_bshd", "head_dim_qk": width, "head_dim_v": width, **changes})


def name_of(answer):
    use_flash, version, use_fused, sub_backend, use_unfused, available = answer
    used = [bool(use_flash), bool(use_fused), bool(use_unfused)]
    assert sum(used) == any(available)
    assert all(is_available for is_available, is_used in zip(available, used, strict=True) if is_used)
    assert sub_backend or not use_fused
    return str(version.major) if use_flash else "fused" if use_fused else "unfused" if use_unfused else None


def chosen(gpu, problem, *assumed):
    return name_of(get_attention_backend(problem, gpu=gpu, assume=[*assumed, "cudnn==9.19.0"]))


@rows
def test_the_truth_table(monkeypatch, row, gpus, width, changes, has_fused, wanted):
    monkeypatch.setenv("NVTE_FUSED_ATTN", str(int(has_fused)))
    assert {chosen(gpu, params(width, **changes), FA2) for gpu in gpus.split()} == {wanted}


def test_row_18_slow_is_still_valid():
    assert chosen("10.0", params(**THD)) == "fused"


@pytest.mark.parametrize(
    ("gpu", "problem", "assumed", "wanted"),
    [
        ("9.0", params(softcap=30.0, **DROPOUT), (FA2, FA3, FA4), "unfused"),
        ("9.0", params(attn_mask_type="causal", max_seqlen_q=4), (FA2, FA3, FA4), "unfused"),
        ("9.0", params(attn_mask_type="causal_bottom_right", max_seqlen_q=4), (FA2, FA3, FA4), "3"),
        ("10.0", params(), (FA2, FA3, FA4), "4"),
        ("12.1", params(attn_mask_type="causal", is_training=False), (FA2, FA4), "2"),
        ("12.1", params(), (FA4,), "4"),
        ("12.0", params(256), (FA4,), "unfused"),
        ("12.1", params(inference_params=SimpleNamespace(is_paged=True, page_size=256)), (FA4,), "unfused"),
        ("12.0", params(num_splits=2), (FA4,), None),
        ("12.0", params(), (FA3,), "unfused"),
        ("8.9", params(256), ("flash-attn==2.5.4",), "unfused"),
        ("10.0", params(), ("flash-attn==2.7.2",), "unfused"),
        ("8.0", params(), ("flash-attn==2.8.4",), "2"),
        ("8.0", params(), ("flash-attn==2.8.5",), "unfused"),
        ("8.0", params(qkv_dtype=torch.float32), (FA2,), "unfused"),
        ("8.0", params(qkv_layout="t3hd", pad_between_seqs=True), (FA2,), None),
    ],
)
def test_the_flash_packages(monkeypatch, gpu, problem, assumed, wanted):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    assert chosen(gpu, problem, *assumed) == wanted


def test_each_switch_removes_its_backend(monkeypatch):
    switches = ["FUSED_ATTN", "FLASH_ATTN_V3", "FLASH_ATTN_V4", "FLASH_ATTN_V2", "UNFUSED_ATTN"]
    for name, wanted in zip(switches, ["3", "4", "2", "unfused", None], strict=True):
        monkeypatch.setenv(f"NVTE_{name}", "0")
        assert chosen("H100", params(), FA2, FA3, FA4) == wanted


def test_reasons_and_determinism(monkeypatch, capsys):
    for name, value in {
        "DEBUG": "1",
        "DEBUG_LEVEL": "2",
        "ALLOW_NONDETERMINISTIC_ALGO": "0",
        "FLASH_ATTN": "0",
    }.items():
        monkeypatch.setenv(f"NVTE_{name}", value)
    assert chosen("12.0", params(), FA2) == "unfused"
    printed = capsys.readouterr().err
    assert "FlashAttention 2: NVTE_FLASH_ATTN is 0" in printed
    assert "FusedAttention: does not take a deterministic backward" in printed


@pytest.mark.parametrize("name", ["NVTE_FLASH_ATTN", "NVTE_FLASH_ATTN_V4", "NVTE_FUSED_ATTN", "NVTE_DEBUG_LEVEL"])
def test_a_malformed_switch_names_itself(monkeypatch, name):
    monkeypatch.setenv(name, "off")
    with pytest.raises(ValueError, match=f"{name} is 'off'"):
        get_attention_backend(params())


@pytest.mark.parametrize(
    "changes",
    [
        {"qkv_layout": "bhsd"},
        {"attn_mask_type": "casual"},
        {"head_dim_v": 0},
        {"attention_dropout": 2},
        {"window_size": 3},
    ],
)
def test_a_bad_parameter_names_itself(changes):
    with pytest.raises(ValueError, match=f"{next(iter(changes))} is "):
        get_attention_backend(params(**changes))


@pytest.fixture
def theirs(install, monkeypatch):
    """TransformerEngine's own module, with flash-attn 2.8.3, and a cuDNN that takes head dims up to 128."""
    monkeypatch.syspath_prepend(libraries.folder("transformer-engine"))
    parents = UTILS.split(".")[:-1]
    libraries.hollow(*(".".join(parents[:count]) for count in range(1, len(parents) + 1)))
    unused = (
        "attention.inference constants cpp_extensions cpu_offload export jit quantization quantized_tensor tensor utils"
    )
    libraries.stub("transformer_engine_torch", *(f"transformer_engine.pytorch.{name}" for name in unused.split()))
    sys.modules["transformer_engine"].__version__ = "2.21.0"
    utils = importlib.import_module(UTILS)
    utils.get_device_compute_capability = lambda _=None: devices.query(None).capability
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    utils.get_cudnn_version = lambda: (9, 19, 0)
    utils.is_in_onnx_export_mode = utils.is_cpu_offload_enabled = lambda: False
    utils.FusedAttnBackend = enum.IntEnum("FusedAttnBackend", {"No_Backend": -1, "F16_arbitrary_seqlen": 1, "FP8": 2})
    utils._get_fused_attn_backend = lambda **call: (
        1 if max(call["head_dim_qk"], call["head_dim_v"]) <= 128 else -1,
        "",
    )
    utils.FlashAttentionUtils.version = Version("2.8.3")
    utils.FlashAttentionUtils.set_flash_attention_version()
    return utils


@pytest.fixture
def corrected(theirs):
    transformer_engine.install()
    transformer_engine.install()
    return lambda problem: theirs.get_attention_backend(theirs.AttentionParams(**vars(problem)))


def test_the_parameters_are_its_own(theirs):
    assert vars(AttentionParams()) == vars(theirs.AttentionParams())


@pytest.mark.parametrize("seed", range(4))
def test_ours_finds_the_flash_attention_that_it_finds(monkeypatch, theirs, corrected, pretend, seed):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    draw, flash = random.Random(seed), theirs.FlashAttentionUtils
    flash.v4_is_installed, flash.fa4_version = True, Version("4.0.0b43")
    flash.v4_validate_head_dims = lambda *_: None  # FlashAttention-4 takes all the widths below
    choices = {
        "qkv_layout": ["thd_thd_thd"],
        "attention_dropout": [0.1],
        "softcap": [30.0],
        "max_seqlen_q": [64],
        "is_training": [False],
        "deterministic": [True],
        "context_parallel": [True],
        "pad_between_seqs": [True],
        "attn_mask_type": ["causal", "causal_bottom_right", "arbitrary"],
        "softmax_type": ["learnable"],
        "core_attention_bias_type": ["post_scale_bias"],
    }
    for _ in range(100):
        changes = {name: draw.choice(choices[name]) for name in draw.sample(sorted(choices), 3)}
        gpu, (width, value_width) = draw.choice(["8.0", "10.0"]), draw.choice([(64, 64), (128, 96), (256, 256)])
        problem = params(width, head_dim_v=value_width, window_size=(-1, -1), **changes)
        pretend(gpu)
        assert chosen(gpu, problem, FA2, FA4) == name_of(corrected(problem)), (gpu, width, value_width, changes)


@rows
def test_an_installed_one_is_corrected(monkeypatch, corrected, pretend, row, gpus, width, changes, has_fused, wanted):
    monkeypatch.setenv("NVTE_FUSED_ATTN", str(int(has_fused)))
    for gpu in gpus.split():
        pretend(gpu)
        before = dict(os.environ)
        assert name_of(corrected(params(width, **changes))) == wanted
        assert os.environ == before


def test_its_other_rules_stay_its_own(monkeypatch, theirs, corrected, pretend):
    pretend("B300")
    assert name_of(corrected(params(256, attn_mask_type="arbitrary"))) == "unfused"
    assert corrected(params(**THD))[3] == theirs.FusedAttnBackend.F16_arbitrary_seqlen
    assert corrected(params()) == theirs.get_attention_backend.__wrapped__(theirs.AttentionParams(**vars(params())))
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    assert (name_of(corrected(params(256))), name_of(corrected(params(**THD)))) == ("unfused", "fused")


def test_without_one_ours_takes_its_name(install):
    transformer_engine.install()
    transformer_engine.install()
    from transformer_engine.pytorch.attention.dot_product_attention.utils import get_attention_backend as theirs

    assert theirs is get_attention_backend
    assert name_of(theirs(params(qkv_dtype=torch.float32))) == "unfused"
