from pathlib import Path

import pytest
from ranks import torchrun

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_cuda_tensors_against_one_process(backend, ranks):
    script = Path(__file__).parents[1] / "rank_checks_on_gpu.py"
    assert torchrun(script, ranks, backend, on_gpu=True).count("passed") == ranks
