from pathlib import Path

import pytest
from ranks import torchrun


@pytest.mark.parametrize("ranks", [2, 3])
def test_gloo_ranks_against_one_process(ranks):
    assert torchrun(Path(__file__).parents[1] / "rank_checks.py", ranks).count("passed") == ranks
