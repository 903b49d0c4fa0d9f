"""Every kernel compiles for each of its targets, uses the tensor cores, and spills no register. No GPU is needed."""

import re
from pathlib import Path

import pytest
from compiled import built_image, compile_triton, device_code, has_a_twin, shared_memory_limit

from attn_vsa._plugin import TRITON

pytest.importorskip("triton")
HERE = Path(__file__).parents[1]
SIZES = [("bfloat16", 128, 64), ("float16", 128, 128), ("float16", 64, 64), ("bfloat16", 64, 256)]


@pytest.fixture(scope="module")
def launched():
    calls = [dict(zip(("dtype", "head_dim", "block_size"), size, strict=True)) for size in SIZES]
    by_arch = {arch: calls[:1] if has_a_twin(arch) else calls for arch in TRITON.evidence}
    return compile_triton(HERE / "compile_triton.py", by_arch)


@pytest.mark.parametrize("arch", TRITON.evidence)
def test_triton_kernels(launched, arch):
    for kernels in launched[arch]:
        assert [kernel["name"] for kernel in kernels] == ["forward", "query_gradient", "key_value_gradients"]
        for kernel in kernels:
            assert kernel["tensor_cores"], kernel
            assert kernel["stack"] == 0, kernel
            assert kernel["shared"] <= shared_memory_limit(arch), kernel


@pytest.mark.parametrize("arch", [arch for arch in TRITON.evidence if not has_a_twin(arch)])
def test_the_approximation_s_triton_kernels(arch):
    """Those that run once for a block or a row may spill; the attention kernels may not."""
    call = {"dtype": "bfloat16", "head_dim": 128, "tokens": 100}
    (kernels,) = compile_triton(HERE / "compile_triton.py", {arch: [call]})[arch]
    assert len({kernel["name"] for kernel in kernels}) == 12
    for kernel in kernels:
        assert kernel["shared"] <= shared_memory_limit(arch), kernel
        assert kernel["name"] != "forward" or (kernel["tensor_cores"] and kernel["stack"] == 0), kernel


def test_other_lists_and_lengths_reuse_the_triton_kernels():
    base = {"dtype": "bfloat16", "head_dim": 128, "block_size": 64}
    changes = [{}, {"width": 1}, {"width": 16, "blocks": 16}, {"width": 7, "blocks": 9, "ragged": True}]
    first, *others = (
        [kernel["key"] for kernel in each]
        for each in compile_triton(HERE / "compile_triton.py", {"sm90": [base | x for x in changes]})["sm90"]
    )
    assert others == [first] * 3


def test_the_blackwell_image(tmp_path):
    """A wrong architecture guard would leave an empty kernel. 10.3 has the same source as 10.0."""
    usage, functions = built_image(HERE.parent, tmp_path, "10.0a")
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
    for name in ("forward", "gradients.*QuerySchedule", "gradients.*KeySchedule"):
        kernels = [code for code in functions if re.search(f"block_sparse_{name}", code.partition("\n")[0])]
        assert len(kernels) == 4
        for code in kernels:
            assert all(instruction in code for instruction in ("UTCHMMA.WS", "LDTM", "STTM", "UTMALDG"))
            assert bool(re.search(r"UTCHMMA\s", code)) == (name == "forward")


def test_the_hopper_image(tmp_path):
    usage, functions = device_code(HERE.parent, tmp_path, "9.0a")
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
    # The waits of one step, times the tile shapes. ptxas waits after every MMA when it runs out of registers.
    backwards = {"backward.*Li64E": 3 * 3 + 2, "backward.*Li128E": 3 * 3 + 4}
    for name, waits in {
        "forward": 2 * 4,
        "int8": 2 * 3 + 3,
        "wide": 4,
        **backwards,
        "query_gradient": 3 * 4,
        "key_gradients": 3 * 3,
    }.items():
        kernels = [code for code in functions if re.search(f"block_sparse_{name}", code.partition("\n")[0])]
        assert len(kernels) == (2 if name in (*backwards, "wide") else 4)
        for code in kernels:
            assert "UTMALDG" in code
            assert "USETMAXREG" in code
            assert code.count("WARPGROUP.DEPBAR") == waits < code.count("HGMMA")
