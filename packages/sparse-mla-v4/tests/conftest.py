import pytest
import torch


@pytest.fixture(params=["mla.sm90", "mla.triton"])
def backend(request):
    if request.param == "mla.sm90":
        request.getfixturevalue("hopper")
    torch.manual_seed(0)
    return request.param
