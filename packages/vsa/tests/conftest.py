import os

import pytest
import torch

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(params=["vsa.sm90", "vsa.triton"])
def backend(request):
    if request.param == "vsa.sm90":
        request.getfixturevalue("hopper")
    torch.manual_seed(0)
    return request.param
