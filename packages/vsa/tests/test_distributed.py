import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attn_vsa.distributed import ulysses_attention

HERE = Path(__file__).parent


def torchrun(script, ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    command = [*launcher, "--nproc-per-node", str(ranks), script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr[:6000]
    return result.stdout


@pytest.mark.parametrize("ranks", [2, 4])
def test_gloo_ranks_against_one_process(ranks):
    assert torchrun(HERE / "rank_checks.py", ranks).count("passed") == ranks


def test_the_example():
    assert torchrun(HERE.parent / "examples/ulysses.py", 2).count("difference from one process 0.000") == 2


def test_without_a_process_group():
    x = torch.zeros(1, 64, 1, 8)
    with pytest.raises(ValueError, match="init_process_group"):
        ulysses_attention(x, x, x, grid=(4, 4, 4), topk=1)
