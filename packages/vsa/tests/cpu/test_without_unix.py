"""What Windows lacks is taken away, in a process of its own. The workflow has a job for the real thing."""

import subprocess
import sys

import pytest

PROGRAM = """
import importlib, os, pkgutil, signal, sys
import matplotlib.figure, torch, torch._dynamo, torch.distributed, triton.language, typer

for name in ("fcntl", "grp", "pwd", "resource", "termios", "tvm_ffi"):
    sys.modules[name] = None
for owner, names in ((os, "fork getuid killpg sched_getaffinity sysconf uname"), (signal, "SIGALRM SIGKILL")):
    for name in names.split():
        vars(owner).pop(name, None)

import attn_core, attn_vsa
from attn_core._dispatch import choice, devices

for package in (attn_core, attn_vsa):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)

q = torch.randn(1, 200, 2, 128, dtype=torch.bfloat16)
assert attn_vsa.approximate_attention(q, q, q).isfinite().all()
for capability in ((8, 6), (8, 9), (12, 0)):
    devices.query = lambda device: devices.Device("cuda", capability, shared_memory=99 * 1024)
    choice.forget_choices()
    print(attn_core.explain(attn_vsa.approximate_attention, q, q, q).selected)
    print(attn_core.explain(attn_vsa.video_sparse_attention, q, q, q, grid=(2, 10, 10), topk=1).selected)
"""


def test_everything_imports_and_triton_serves_the_rtx_cards():
    pytest.importorskip("triton")
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() == ["vsa.triton"] * 6
