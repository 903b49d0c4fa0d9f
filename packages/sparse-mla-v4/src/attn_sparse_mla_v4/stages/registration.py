"""Registers a stage's launcher, which writes into tensors that it is given, with `torch.library`."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from attn_core._custom_ops import define_op, needs_dispatcher, on_own_device
from attn_core._ops.checks import check_addresses

Launcher = Callable[..., None]


def stage_op(name: str, *, writes: Collection[str], aligned: Collection[str] = ()) -> Callable[[Launcher], Launcher]:
    """The launcher needs type annotations, and a tensor as its first argument. Call the result positionally."""

    def decorate(launcher: Launcher) -> Launcher:
        names = list(inspect.signature(launcher).parameters)

        def launch(*arguments: Any) -> None:
            check_addresses(dict(zip(names, arguments, strict=True)), aligned, writes)
            launcher(*arguments)

        schema = torch.library.infer_schema(launcher, mutates_args=writes)
        op = define_op(f"attn_sparse_mla_v4::{name}", launch, lambda *_: None, schema, torch.Tag.needs_exact_strides)

        def call(*arguments: Any) -> None:
            # `needs_dispatcher` looks at the types of three tensors, and a stage may have only two.
            if needs_dispatcher((arguments[0], *(x for x in arguments if isinstance(x, Tensor)))):
                op(*arguments)
            else:
                on_own_device(launch, *arguments)

        return call

    return decorate
