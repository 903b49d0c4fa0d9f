import pytest
from emulated import serving


@pytest.fixture(params=["vsa.sm90", "vsa.sm100", "vsa.triton"])
def backend(request):
    with serving(request.param, "vsa-delayed") as name:
        yield name
