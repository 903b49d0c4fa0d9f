"""Which calls a benchmark replays from a CUDA graph."""

import time

import pytest
import torch

from attn_core.plugin.bench import median_seconds

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("waits_for_the_device", "is_replayed"), [(False, True), (True, False)])
def test_a_short_call_is_replayed_however_slow_its_host_is(waits_for_the_device, is_replayed):
    x, captured = torch.zeros(1, device="cuda"), []

    def work():
        if waits_for_the_device:
            x.item()
        time.sleep(2e-3)
        captured.append(torch.cuda.is_current_stream_capturing())
        x.add_(1)

    work()
    median_seconds({"slow host": work}, x.device, 1)
    assert any(captured) == is_replayed
