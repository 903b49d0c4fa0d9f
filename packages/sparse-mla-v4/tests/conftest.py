import pytest
from emulated import serving


@pytest.fixture(params=["mla.sm80", "mla.sm90", "mla.sm100", "mla.triton"])
def backend(request):
    with serving(request.param, "v4-delayed", verified=True) as name:
        yield name


@pytest.fixture(params=["v4.sm90", "v4.sm100"])
def stages(request):
    """Serves the calls that pin nothing."""
    with serving(request.param, "v4-immediate", verified=True) as name:
        yield name
