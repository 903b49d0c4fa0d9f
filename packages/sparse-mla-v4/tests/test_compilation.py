"""Every kernel compiles for each of its targets, uses the tensor cores, and spills no register. No GPU is needed."""

import re
from pathlib import Path

import pytest
from compiled import compile_triton, hopper_image

from attn_sparse_mla_v4._plugin import TRITON

pytest.importorskip("triton")
HERE = Path(__file__).parent
CALLS = [("all_fused", 512), ("fp8", 576), ("heads_64", 576), ("signals", 512), ("one_long_row", 512), ("decode", 512)]


@pytest.mark.parametrize("arch", TRITON.evidence)
def test_triton_kernels(arch):
    launched = compile_triton(HERE / "compile_triton.py", int(arch.removeprefix("sm")), CALLS)
    kernels = [kernel for call in launched for kernel in call]
    assert {kernel["name"] for kernel in kernels} == {"attend", "merge", "await_flags"}
    for kernel in kernels:
        assert kernel["tensor_cores"] == (kernel["name"] == "attend"), kernel
        assert kernel["stack"] == 0, kernel
        assert kernel["shared"] <= 99 * 1024, kernel


def test_the_hopper_image(tmp_path):
    usage, functions = hopper_image(HERE.parent, tmp_path)
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
    assert sum("index_logits" in code and code.count("WARPGROUP.DEPBAR") == 1 for code in functions) == 3
    wide, narrow = ([code for code in functions if name in code.partition("\n")[0]] for name in ("wide", "narrow"))
    assert len(wide) == len(narrow) == 2
    assert all("USETMAXREG" in code and "HMMA" in code for code in narrow)
    for code in wide:
        assert "USETMAXREG" in code
        # One wait for the values, and for the first and the later scores. Short of registers, ptxas adds many.
        assert code.count("WARPGROUP.DEPBAR") == 3 < code.count("HGMMA")
        # A role that is taken as divergent loses its uniform registers.
        assert "BRA.DIV" not in code
