from pathlib import Path

import pytest

from attn_build import archs, images
from attn_build.toolchain import Toolchain


def names(value):
    return " ".join(arch.name + "+PTX" * arch.ptx for arch in archs.parse(value))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("9.0a", "90a"),
        ("9.0", "90a"),
        ("10.0a", "100a"),
        ("10.3;10.0", "100a 103a"),
        (" 8.0 \t 8.6+PTX;12.0f;", "80 86+PTX 120f"),
        ("9.0;9.0a+PTX;Hopper", "90a+PTX"),
        ("10.0a;10.0f", "100a 100f"),
        ("8.6(8.0)", "86"),
        ("Ampere;Ada", "80 86+PTX 89+PTX"),
        ("Ampere+Tegra+PTX", "87+PTX"),
        ("Blackwell", "100a 103a 120 121+PTX"),
        ("Common", "80 86 89 90a 100a 120"),
        ("8.8;10.7a;Rubin", "88 107+PTX 107a"),
        ("none", ""),
    ],
)
def test_both_grammars(value, expected):
    assert names(value) == expected


@pytest.mark.parametrize("value", [None, "", "native", "Auto"])
def test_unset_means_the_visible_gpus(value, monkeypatch):
    monkeypatch.setattr(archs, "visible_capabilities", lambda: ["9.0", "12.0", "9.0"])
    assert names(value) == "90a 120"
    monkeypatch.setattr(archs, "visible_capabilities", list)
    assert names(value) == ""


@pytest.mark.parametrize("value", ["90a", "sm_90", "8.0,9.0", "9.0f", "8.0a", "9.1", "9", "9.0;none", ";", "9.0+CUBIN"])
def test_a_malformed_list_names_itself_and_what_is_accepted(value):
    with pytest.raises(ValueError, match=r"TORCH_CUDA_ARCH_LIST is .* It takes .*9\.0\[a\]") as caught:
        archs.parse(value)
    assert repr(value) in str(caught.value)


def test_ptx_adds_a_second_gencode():
    assert archs.parse("9.0+PTX")[0].gencode == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90a,code=compute_90a",
    ]


@pytest.mark.parametrize(
    ("value", "version", "message"),
    [
        ("10.0;10.3", (12, 8), r"sm_103a, which needs CUDA 12.9 or later, and nvcc is 12.8. Set CUDA_HOME"),
        ("10.0f", (12, 8), "sm_100f, which needs CUDA 12.9"),
        ("11.0", (12, 9), "sm_110, which needs CUDA 13.0"),
    ],
)
def test_a_toolkit_that_is_too_old_fails_before_anything_is_built(tmp_path, value, version, message):
    toolchain = Toolchain(Path("nvcc"), version, [], None, [], {})
    with pytest.raises(ValueError, match=message):
        images.write_images(
            tmp_path, "any", dict.fromkeys(archs.parse(value), ("csrc",)), toolchain, [], tmp_path / "out"
        )
    assert list(tmp_path.iterdir()) == []
