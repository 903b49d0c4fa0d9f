"""What the `attn` command takes, and what it says of the rest."""

import pytest

from attn_core._dispatch.gpus import capability_of


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "--gpu", "fast"], "error: gpu is 'fast'; it takes an architecture such as sm90"),
        (["explain", "--op", "sum"], "error: op is 'sum'; it takes attention, block_sparse_attention"),
        (["explain", "--op", "sparse_mla_backward", "--training"], "error: op is 'sparse_mla_backward', which has no"),
        (["explain", "--dtype", "int8"], "error: dtype is 'int8'"),
        (["verify", "nobody"], "error: backend is 'nobody'"),
        (["bench", "nothing"], "error: suite is 'nothing'"),
        (["demo", "nothing"], "error: demo is 'nothing'"),
    ],
)
def test_bad_input_prints_one_message(attn, arguments, message):
    (line,) = attn(*arguments, status=1).splitlines()
    assert line.startswith(message)


def test_version_and_short_help(attn):
    assert attn("--version").startswith("attn-core 0.")
    assert "doctor" in attn("-h")
    assert "--matrix" in attn("explain", "-h")


@pytest.mark.parametrize(
    ("capability", "names"),
    [
        ((7, 5), ["Tesla T4"]),
        ((8, 0), ["NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"]),
        ((8, 6), ["NVIDIA RTX A5000", "NVIDIA GeForce RTX 3080 Ti Laptop GPU", "NVIDIA A10-24Q"]),
        ((8, 9), ["NVIDIA RTX 6000 Ada Generation", "NVIDIA GeForce RTX 4090 D", "NVIDIA L20"]),
        (
            (9, 0),
            ["NVIDIA GH200 480GB", "NVIDIA GH200 144G HBM3e", "NVIDIA H20-3e", "GPU 0: NVIDIA H200 (UUID: GPU-1)"],
        ),
        ((10, 3), ["NVIDIA B300 SXM6 AC"]),
        ((12, 0), ["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "NVIDIA GeForce RTX 5090 D v2"]),
    ],
)
def test_gpus_as_nvidia_smi_names_them(capability, names):
    assert {capability_of(name) for name in names} == {capability}
