"""`attn bench select`."""

from functools import partial

import torch

from attn_backend_select._tuning.workloads import STANDARD, Shape, Workload
from attn_core.plugin import Race, Suite


def _race(shape: Shape, device: torch.device) -> Race:
    return Workload(shape, device).race(with_choice=True)


select = partial(Suite.of, _race, [(shape,) for shape in STANDARD])
