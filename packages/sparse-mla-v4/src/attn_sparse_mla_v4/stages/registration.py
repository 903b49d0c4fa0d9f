"""Registers a stage's launchers, which write into tensors that they are given, with `torch.library`."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from attn_core._custom_ops import define_op, needs_dispatcher, on_own_device
from attn_core._ops.checks import check_addresses
from attn_core.plugin import Op, load_image, resolve

Launcher = Callable[..., None]


def stage_op(
    name: str, *, writes: Collection[str], aligned: Collection[str] = (), like: Launcher | None = None
) -> Callable[[Launcher], Launcher]:
    """The launcher, or `like`, needs type annotations and a tensor as its first argument. Call it positionally."""

    def decorate(launcher: Launcher) -> Launcher:
        names = list(inspect.signature(like or launcher).parameters)

        def launch(*arguments: Any) -> None:
            check_addresses(dict(zip(names, arguments, strict=True)), aligned, writes)
            launcher(*arguments)

        schema = torch.library.infer_schema(like or launcher, mutates_args=writes)
        op = define_op(f"attn_sparse_mla_v4::{name}", launch, lambda *_: None, schema, torch.Tag.needs_exact_strides)

        def call(*arguments: Any) -> None:
            # `needs_dispatcher` looks at the types of three tensors, and a stage may have only two.
            if needs_dispatcher((arguments[0], *(x for x in arguments if isinstance(x, Tensor)))):
                op(*(x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in arguments))
            else:
                with torch.no_grad():
                    on_own_device(launch, *arguments)

        return call

    return decorate


def call_image(function: str, *arguments: Any) -> None:
    """The first argument gives the device."""
    as_bytes = (x.view(torch.uint8) if getattr(x, "dtype", None) == torch.float8_e4m3fn else x for x in arguments)
    getattr(load_image("attn_sparse_mla_v4", arguments[0].device), function)(*as_bytes)


class Stage:
    """An op whose kernel takes the arguments of its reference. Without a `kernel`, they go to the image as they are.

    It must be the attribute `name.upper()` of the module `home`, by default the reference's. Its conformance cases
    have that name in the module `cases` beside it.
    """

    def __init__(
        self, name: str, reference: Launcher, *, writes: Collection[str], aligned: Collection[str] = (),
        dims: Mapping[str, int] | None = None, features: tuple[str, ...] = (), kernel: Launcher | None = None,
        home: str | None = None,
    ) -> None:  # fmt: skip
        self.target = f"{home or reference.__module__}:{name.upper()}"
        self.op = Op(
            name=name, dims=dims or {}, features=features, reference=f"{self.target}.reference",
            cases=f"{reference.__module__.rpartition('.')[0]}.cases:{name.upper()}", differentiable=False,
            auxiliary=True,
        )  # fmt: skip

        def in_full_precision(*arguments: Any) -> None:
            with torch.autocast(arguments[0].device.type, enabled=False):
                reference(*arguments)

        def from_image(*arguments: Any) -> None:
            call_image(name, *arguments)

        self.reference = stage_op(f"reference_{name}", writes=writes, like=reference)(in_full_precision)
        self.kernel = stage_op(f"cuda_{name}", writes=writes, aligned=aligned, like=reference)(kernel or from_image)

    def resolve(
        self, first: Tensor, backend: str | None, dims: tuple[int, ...] = (), used: tuple[bool, ...] = ()
    ) -> Launcher:
        """`first` gives the call's device and dtype."""
        sizes = tuple((name, size.__index__()) for name, size in zip(self.op.dims, dims, strict=True))
        return resolve(self.op.name, (first.detach(),), sizes, self.op.features_used(*map(bool, used)), backend)
