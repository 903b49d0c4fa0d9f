"""Every kernel compiles for each of its targets, uses the tensor cores, and spills no register. No GPU is needed."""

import re
from pathlib import Path

import pytest
from compiled import built_image, compile_triton, device_code, has_a_twin

from attn_sparse_mla_v4._plugin import TRITON

pytest.importorskip("triton")
HERE = Path(__file__).parents[1]
CALLS = [
    ("all_fused", 512),
    ("fp8", 576),
    ("heads_64", 576),
    ("signals", 512),
    ("one_long_row", 512),
    ("decode", 512),
    ("v41", 512),
]
TRAINING = ("row_sums", "attention_factors", "mix_rows", "mix_heads", "add_in_order")
TRAINING += ("head_sums", "query_gradients", "key_gradients")


@pytest.fixture(scope="module")
def launched():
    calls = {arch: CALLS[:1] if has_a_twin(arch) else CALLS for arch in TRITON.evidence}
    return compile_triton(HERE / "compile_triton.py", calls)


@pytest.mark.parametrize("arch", TRITON.evidence)
def test_triton_kernels(launched, arch):
    kernels = [kernel for call in launched[arch] for kernel in call]
    wanted = {"attend", "score_keys"} | (set() if has_a_twin(arch) else {"merge", "await_flags", *TRAINING})
    assert {kernel["name"] for kernel in kernels} == wanted
    for kernel in kernels:
        assert kernel["tensor_cores"] == (kernel["name"] not in ("merge", "await_flags", "row_sums", "add_in_order")), (
            kernel
        )
        assert kernel["stack"] == 0, kernel
        assert kernel["shared"] <= 99 * 1024, kernel


def test_the_blackwell_image(tmp_path):
    """A wrong architecture guard would leave an empty kernel. 10.3 has the same source as 10.0."""
    usage, functions = built_image(HERE.parent, tmp_path, "10.0a")
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
    for name, count, mma in [
        ("mla_sm100.*Li1E", 6, "UTCHMMA.WS"),
        ("mla_sm100.*Li2E", 6, "UTCHMMA.2CTA"),
        ("v4_(linear|root)", 7, "UTCQMMA"),
        ("v4_linear.*ScaledTileILi2E", 1, "UTCQMMA.2CTA"),
        ("index_logits.*Lb0", 6, "UTCQMMA"),
        ("index_logits.*Lb1", 6, "UTCOMMA"),
    ]:
        kernels = [code for code in functions if re.search(name, code.partition("\n")[0])]
        assert len(kernels) == count, name
        assert all(mma in code and "LDTM" in code for code in kernels), name


def test_the_hopper_image(tmp_path):
    usage, functions = device_code(HERE.parent, tmp_path, "9.0a")
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
    assert sum("index_logits" in code and code.count("WARPGROUP.DEPBAR") == 1 for code in functions) == 12
    gemms = [code for code in functions if re.search("v4_(linear|root)", code.partition("\n")[0])]
    assert len(gemms) == 7
    # Short of registers, ptxas waits after each instruction, and not after every fourth.
    assert all(0 < 4 * code.count("WARPGROUP.DEPBAR") <= len(re.findall(r"[QH]GMMA", code)) for code in gemms)
    backwards = [code for code in functions if "mla_backward" in code.partition("\n")[0]]
    # One wait for dQ, and with each of the two senders one for the scores and one for each panel.
    assert sorted(code.count("WARPGROUP.DEPBAR") for code in backwards) == [1 + 2 * (1 + panels) for panels in (8, 9)]
    assert all("F32x4" in code for code in backwards)
    wide, narrow = (
        [code for code in functions if name in code.partition("\n")[0]] for name in ("mla_wide", "mla_narrow")
    )
    assert len(wide) == len(narrow) == 6
    # Only those for a mix of models' formats may outgrow 128 KiB of instructions, which slows a small decode.
    assert sum("/*20000*/" in code for code in wide + narrow) <= 2
    assert all("USETMAXREG" in code and "HMMA" in code for code in narrow)
    for code in wide:
        assert "USETMAXREG" in code
        # One wait for the values, and for the first and the later scores. Short of registers, ptxas adds many.
        assert code.count("WARPGROUP.DEPBAR") == 3 < code.count("HGMMA")
        # A role that is taken as divergent loses its uniform registers.
        assert "BRA.DIV" not in code


NEWER_THAN = {
    "8.0": r"E4M3|E5M2|\bQMMA|GMMA|UTMA|UBLKCP|STSM|SYNCS|USETMAXREG|ACQBULK|PREEXIT|UCGABAR",
    "8.9": r"GMMA|UTMA|UBLKCP|STSM|SYNCS|USETMAXREG|ACQBULK|PREEXIT|UCGABAR",
    "12.0": r"GMMA|UTC|LDTM|USETMAXREG",
}


@pytest.mark.parametrize("arch", NEWER_THAN)
def test_the_images_for_warp_mmas(arch, tmp_path):
    usage, functions = device_code(HERE.parent, tmp_path, arch)
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
    assert not re.search(NEWER_THAN[arch], "".join(functions))
    for name, count, mma in [
        ("mla_sm80", 4, "HMMA.16816.F32.BF16"),
        ("index_logits", 6, "HMMA" if arch == "8.0" else "QMMA"),
    ]:
        kernels = [code for code in functions if name in code.partition("\n")[0]]
        assert len(kernels) == count, name
        assert all(mma in code and "LDGSTS" in code for code in kernels), name
    for name in ("learned_topk", "v4_quantize", "v4_insert_rows", "v4_compress", "v4_combine_indices"):
        assert any(name in code.partition("\n")[0] for code in functions), name


@pytest.mark.parametrize("arch", ["8.6", "12.1"])
def test_the_mma_kernels_of_their_twins(arch, tmp_path):
    usage, functions = device_code(HERE.parent, tmp_path, arch, "csrc/sparse_mla/sm80", "csrc/index_logits/sm80")
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
    assert not re.search(NEWER_THAN["8.0" if arch == "8.6" else "12.0"], "".join(functions))
