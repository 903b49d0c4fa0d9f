"""What softmax attention in PyTorch needs around a kernel."""

import contextlib

import torch
from torch import Tensor

from attn_core.plugin.checks import is_autocast


def working_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def full_precision(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """Keeps autocast from narrowing the products on x's device."""
    if is_autocast(x):
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()


def join_sink(lse: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    """For a result computed without the sink: its output's factor, and the lse that includes the sink."""
    return (lse.where(lse > -torch.inf, 0) - sink).sigmoid()[..., None], torch.logaddexp(lse, sink)
