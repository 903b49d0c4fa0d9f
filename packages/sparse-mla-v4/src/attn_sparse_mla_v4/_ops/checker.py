"""Argument checks that the stages share."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from attn_core.plugin import checks, resolve

T = TypeVar("T")
Dtypes = torch.dtype | tuple[torch.dtype, ...]
Shape = tuple[int | str, ...]


def check_beside(name: str, x: Tensor, dtype: Dtypes, first_name: str, first: Tensor) -> None:
    checks.check_tensor(name, x, dtype if isinstance(dtype, tuple) else (dtype,), None)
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
            checks.check_shape(name, bounds, lead, "one for each row")
            if checks.checks_contents() and checks.can_read(bounds):
                checks.check_range(name, bounds, 0, most)
    return [None if bounds is None else bounds.flatten().contiguous() for bounds in (row_starts, row_ends)]


class Arguments:
    """Checks the tensors of one call, of which the first decides the device. In a shape, a name stands for any size."""

    def __init__(self, name: str, first: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
        checks.check_tensor(name, first, dtypes, None)
        self._name, self._first = name, first

    def tensor(self, name: str, x: Tensor, dtype: Dtypes, *shapes: Shape) -> Tensor:
        check_beside(name, x, dtype, self._name, self._first)
        for shape in shapes:
            if len(shape) == x.ndim and all(isinstance(a, str) or a == b for a, b in zip(shape, x.shape, strict=True)):
                if max(x.shape) >= 2**31:
                    raise ValueError(f"{name} has shape {tuple(x.shape)}; each size must be below 2**31")
                return x
        wanted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it takes {wanted}")

    def packed(self, name: str, x: Tensor, dtype: Dtypes, shape: Shape) -> Tensor:
        """For small inputs, which are copied if they are not contiguous."""
        return self.tensor(name, x, dtype, shape).contiguous()

    def rows(self, name: str, x: Tensor, dtype: Dtypes, *shapes: Shape) -> Tensor:
        checks.check_rows_are_aligned(name, self.tensor(name, x, dtype, *shapes))
        return x

    def out(self, name: str, x: Tensor | None, dtype: Dtypes, shape: tuple[int, ...], *, whole: bool = False) -> Tensor:
        """The caller's buffer or a new one. Its rows are aligned; or with `whole`, all of it is contiguous."""
        if x is None:
            return self._first.new_empty(shape, dtype=dtype[0] if isinstance(dtype, tuple) else dtype)
        self.tensor(name, x, dtype, shape)
        if not whole:
            checks.check_rows_are_aligned(name, x)
        elif not x.is_contiguous():
            raise ValueError(f"{name} has strides {x.stride()}; it takes a contiguous tensor")
        checks.check_writable(name, x)
        return x

    def rotation(self, positions: Tensor | None, cos_sin: Tensor | None, rows: int, channels: int) -> Tensor | None:
        """Returns the positions."""
        if positions is None and cos_sin is None:
            return None
        if positions is None or cos_sin is None:
            raise ValueError(f"{'positions' if positions is None else 'cos_sin'} is None; the two go together")
        self.rows("cos_sin", cos_sin, torch.float32, ("positions", "R"))
        checks.check_rotary_table("cos_sin", cos_sin, channels)
        return self.packed("positions", positions, torch.int64, (rows,))


def parts_of(name: str, value: tuple[T, ...] | None, count: int) -> tuple[T | None, ...]:
    """The buffers of a function with several results."""
    if value is not None and (not isinstance(value, tuple) or len(value) != count):
        raise TypeError(f"{name} has type {type(value).__name__}; it takes a tuple of {count}, like the result")
    return (None,) * count if value is None else value


def rope_dim(cos_sin: Tensor | None) -> int:
    return 64 if cos_sin is None else cos_sin.shape[1]


def checked_indices(out: Tensor | None, rows: int, k: int, first_name: str, first: Tensor) -> Tensor:
    checks.check_count("k", k, 0)
    if out is None:
        return first.new_empty(rows, k, dtype=torch.int32)
    check_beside("out", out, torch.int32, first_name, first)
    checks.check_shape("out", out, (rows, k), "[T, k]")
    check_matrix("out", out)
    checks.check_writable("out", out)
    return out


def run(args: Any, backend: str | None, work: int) -> None:
    """Resolves a stage's record, and launches it unless there is no `work`."""
    forward = resolve(args, backend)
    if work:
        forward(args)
