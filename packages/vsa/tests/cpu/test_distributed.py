from pathlib import Path

import pytest
import torch
from ranks import torchrun

from attn_vsa.distributed import ulysses_attention

HERE = Path(__file__).parents[1]


@pytest.mark.parametrize("ranks", [2, 4])
def test_gloo_ranks_against_one_process(ranks):
    assert torchrun(HERE / "rank_checks.py", ranks).count("passed") == ranks


def test_the_example():
    assert torchrun(HERE.parent / "examples/ulysses.py", 2).count("difference from one process 0.000") == 2


def test_without_a_process_group():
    x = torch.zeros(1, 64, 1, 8)
    with pytest.raises(ValueError, match="init_process_group"):
        ulysses_attention(x, x, x, grid=(4, 4, 4), topk=1)
