import pytest
from emulated import serving


@pytest.fixture(params=["vsa.sm90", "vsa.sm100", "vsa.triton"])
def backend(request):
    with serving(request.param, "vsa-delayed") as name:
        yield name


@pytest.fixture
def always_one_pass(monkeypatch):
    """vsa.sm90 then takes its one-pass backward at every size."""
    monkeypatch.setattr("attn_vsa._backends.cuda.kernels.one_pass_is_faster", lambda *sizes: True)


@pytest.fixture(params=["by size", "one pass"])
def each_backward(request, backend):
    if request.param == "one pass":
        if backend != "vsa.sm90":
            pytest.skip("has only one backward")
        request.getfixturevalue("always_one_pass")
