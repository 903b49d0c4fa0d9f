import contextlib

import pytest
import torch
from emulated import blackwell

_CAPABILITIES = {"vsa.sm90": [(9, 0)], "vsa.sm100": [(10, 0), (10, 3)]}


@pytest.fixture(params=["vsa.sm90", "vsa.sm100", "vsa.triton"])
def backend(request):
    """On Hopper, vsa.sm100 is emulated."""
    capability = torch.cuda.get_device_capability()
    is_emulated = (request.param, capability) == ("vsa.sm100", (9, 0))
    if not is_emulated and capability not in _CAPABILITIES.get(request.param, [capability]):
        pytest.skip("is made for another GPU")
    torch.manual_seed(0)
    with blackwell("vsa-delayed") if is_emulated else contextlib.nullcontext():
        yield request.param
