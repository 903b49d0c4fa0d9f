import pytest
import torch


@pytest.fixture(params=["vsa.sm90", "vsa.triton"])
def backend(request):
    if request.param == "vsa.sm90":
        request.getfixturevalue("hopper")
    torch.manual_seed(0)
    return request.param
