"""Argument checks that the stages share."""

import torch
from torch import Tensor

from attn_core import _settings
from attn_core._ops import checks
from attn_core._ops.sparse_mla.arguments import check_shape


def check_beside(name: str, x: Tensor, dtype: torch.dtype, first_name: str, first: Tensor) -> None:
    checks.check_tensor(name, x, (dtype,), None)
    if x.device != first.device:
        raise ValueError(f"{name} is on device {x.device}; it must be on that of {first_name}, {first.device}")


def check_matrix(name: str, x: Tensor) -> None:
    if x.ndim != 2 or x.shape[0] >= 2**31 or x.shape[1] >= 2**31:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it takes 2 dimensions, each below 2**31")
    if x.numel() and x.shape[1] > 1 and x.stride(1) != 1:
        raise ValueError(f"{name} has strides {x.stride()}; its last stride must be 1")


def checked_bounds(
    row_starts: Tensor | None, row_ends: Tensor | None, lead: tuple[int, ...], most: int, first_name: str, first: Tensor
) -> list[Tensor | None]:
    """Each as a contiguous list."""
    for name, bounds in (("row_starts", row_starts), ("row_ends", row_ends)):
        if bounds is not None:
            check_beside(name, bounds, torch.int32, first_name, first)
            check_shape(name, bounds, lead, "one for each row")
            if not torch.compiler.is_compiling() and _settings.switch("ATTN_CHECK") and checks.can_read(bounds):
                checks.check_range(name, bounds, 0, most)
    return [None if bounds is None else bounds.flatten().contiguous() for bounds in (row_starts, row_ends)]
