"""The kernels compile for SM120, use the tensor cores, and spill no register. No GPU is needed."""

import re
from pathlib import Path

import pytest
from compiled import built_image

from attn_sm120_fwd._backends.mma.tiling import TILINGS

pytest.importorskip("triton")


def test_the_image(tmp_path):
    """It is built as on a machine without a CUDA toolkit."""
    usage, functions = built_image(Path(__file__).parents[2], tmp_path, "12.0", CUDA_HOME="wheels")
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
    kernels = [code for code in functions if "attention_forward" in code.partition("\n")[0]]
    assert len(kernels) == 2 * len(TILINGS)
    assert all(name in code for code in kernels for name in ("HMMA", "LDSM", "LDGSTS"))
