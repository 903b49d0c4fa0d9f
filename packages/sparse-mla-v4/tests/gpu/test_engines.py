"""A whole engine with and without us. It is skipped unless that engine is installed, and takes several minutes."""

import importlib.util

import pytest

from engines.compare import Engine, differences
from engines.worker import Setup

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


@pytest.mark.parametrize("speculative", [False, True])
@pytest.mark.parametrize("model", ["v4", "glm"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_log_probabilities_agree_and_every_call_is_ours(engine, model, speculative):
    """The measure of FP8's noise is how far the engine differs from itself in another batch."""
    if not importlib.util.find_spec(engine):
        pytest.skip(f"{engine} is not installed")
    setup = Setup(engine, model, heads=16)
    with Engine(setup._replace(speculative=speculative), with_us=True) as ours, Engine(setup, with_us=False) as theirs:
        expected = theirs.completions()
        limit = 2 * differences(theirs.completions(one_by_one=True), expected)["prompt"]
        found = differences(ours.completions(), expected)
        assert max(found["prompt"], found["decoded"]) < limit
        for side, calls in (("our", ours.calls()), ("their", theirs.calls())):
            assert {kind for kind, count in calls.items() if count} == {kind for kind in calls if kind.startswith(side)}
        ours.ask("on_the_model", "zero_attention")
        assert differences(ours.completions(), expected)["prompt"] > 4 * limit
