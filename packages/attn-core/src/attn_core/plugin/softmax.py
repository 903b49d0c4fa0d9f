"""What softmax attention in PyTorch needs around a kernel."""

import contextlib

import torch

from attn_core.plugin.checks import is_autocast


def working_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def full_precision(x: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Keeps autocast from narrowing the products on x's device."""
    if torch._C._is_any_autocast_enabled() and is_autocast(x):
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()


def join_sink(lse: torch.Tensor, sink: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For a result computed without the sink: its output's factor, and the lse that includes the sink."""
    return (lse.where(lse > -torch.inf, 0) - sink).sigmoid()[..., None], torch.logaddexp(lse, sink)
