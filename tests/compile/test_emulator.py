"""The rewriter. What the rewritten code does is tested on a GPU, in tests/emulation."""

import re
import sys
from pathlib import Path

import pytest

from attn_build.toolchain import system_nvcc
from emulator import rewriter
from emulator.forms import Timing

ROOT = Path(__file__).resolve().parents[2]
LOAD, WAIT = "tcgen05.ld.sync.aligned.32x32b.x2.b32 {%r1, %r2}, [%r3 + 8];", "tcgen05.wait::ld.sync.aligned;"


@pytest.fixture
def rewrite(monkeypatch):
    monkeypatch.setattr(rewriter, "_runtime", lambda _: "")

    def run(body, target="sm_100a", **timing):
        ptx = f".version 8.8\n.target {target}\n.address_size 64\n.visible .entry kernel()\n{{\n{body}\nret;\n}}"
        return rewriter.rewrite(ptx, Timing(**timing), Path("nvcc"))

    return run


@pytest.mark.parametrize(
    "opcode",
    [
        "tcgen05.mma.cta_group::2.kind::f8f6f4",
        "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.scale_vec::4X",
        "tcgen05.ld.sync.aligned.16x128b.x1.b32",
        "tcgen05.cp.cta_group::1.128x256b",
        "cp.async.bulk.tensor.2d.shared::cluster.global.tile::gather4.mbarrier::complete_tx::bytes",
        "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128",
        "bar.arrive",
    ],
)
def test_other_forms_are_refused_by_name(rewrite, opcode):
    with pytest.raises(ValueError, match=f"^{re.escape(opcode)} is not emulated"):
        rewrite(f"{WAIT} @!%p1 {opcode} [%r1], [%r2];")


def test_other_targets_and_operands_are_refused(rewrite):
    with pytest.raises(ValueError, match="the target is sm_90a; it takes PTX for sm_100a or sm_103a"):
        rewrite("", "sm_90a")
    with pytest.raises(ValueError, match="has the last operand 3"):
        rewrite("tcgen05.mma.cta_group::1.kind::f16 [%r1], %rd1, %rd2, %r2, %p1, 3;")


def test_a_module_without_tcgen05_only_gets_the_new_target(rewrite):
    ptx = rewrite("bar.sync 0; // tcgen05.cp", "sm_103a")
    assert ".target sm_90a" in ptx
    assert "emulator" not in ptx


def test_a_delayed_load_arrives_at_a_wait_in_its_block(rewrite):
    use = "add.s32 %r4, %r1, 1;"
    for timing in ({}, {"delayed": True, "prompt_loads": True}):
        assert "ld.volatile.b32 %r1" in rewrite(f"{LOAD} {use} {WAIT}", **timing).partition(use)[0]
    before, _, after = rewrite(f"{LOAD} {use} {WAIT}", delayed=True).partition(use)
    assert "mov.b32 %r1, 0x7fff7fff;" in before
    assert "ld.volatile.b32 %r1" in after
    assert "ld.volatile.b32" not in before + rewrite(f"{LOAD} @%p1 bra later; {WAIT} later:", delayed=True)


def test_tritons_ptx_becomes_a_cubin_for_hopper(run, tmp_path):
    pytest.importorskip("triton")
    if not system_nvcc():
        pytest.skip("needs nvcc")
    run(sys.executable, ROOT / "tests/emulation/triton_chain.py", "bf16", "mn", "chain.ptx", cwd=tmp_path)
    assert "tcgen05.mma" in (tmp_path / "chain.ptx").read_text()
    emulate = (sys.executable, ROOT / "tools/emulate.py", "--delayed")
    run(*emulate, "chain.ptx", "chain.cubin", cwd=tmp_path)
    assert b"sm_90a" in (tmp_path / "chain.cubin").read_bytes()
    assert "it takes one file that ends in .ptx or .cubin" in run(*emulate, "chain.ptx", "x.o", cwd=tmp_path, status=1)
    assert "No such file" in run(*emulate, "absent.ptx", "x.ptx", cwd=tmp_path, status=1)
