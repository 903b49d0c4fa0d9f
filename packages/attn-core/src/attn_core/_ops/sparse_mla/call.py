"""What an implementation of `sparse_mla` receives, and its registration with `torch.library`."""

import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_core._custom_ops import define_op, needs_dispatcher, on_own_device
from attn_core._ops.checks import check_addresses


class MlaCall(NamedTuple):
    """A checked call, with one row for each query. Later releases may add fields, so read them by name."""

    q: Tensor
    """[T, H, D], none of them 0."""
    cache: Tensor
    """[pages, P, D] in q's dtype, or uint8 [pages, P, 584 or 656]."""
    indices: Tensor
    lengths: Tensor | None
    """[B, S] with B S = T, and any strides."""
    extra_cache: Tensor | None
    extra_indices: Tensor | None
    extra_lengths: Tensor | None
    sink: Tensor | None
    q_positions: Tensor | None
    q_cos_sin: Tensor | None
    o_positions: Tensor | None
    o_cos_sin: Tensor | None
    q_ready: Tensor | None

    out: Tensor | None
    lse: Tensor | None
    max_logits: Tensor | None
    o_values: Tensor | None
    o_scales: Tensor | None
    o_ready: Tensor | None
    status: Tensor | None

    scale: float
    q_eps: float
    timeout: float
    rows_per_flag: int
    ready_rows: int
    max_sms: int
    """0: all."""
    batch_invariant: bool

    def pools(self) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        """Each pool's cache, indices and lengths."""
        pools = [(self.cache, self.indices, self.lengths)]
        if self.extra_cache is not None and self.extra_indices is not None:
            pools.append((self.extra_cache, self.extra_indices, self.extra_lengths))
        return pools


Kernel = Callable[[MlaCall], None]

_WRITTEN = ("out", "lse", "max_logits", "o_values", "o_scales", "o_ready", "status")
_FROM_THE_CALLER = ("out", "o_values", "o_scales", "o_ready", "status")
_VECTORISED = ("q", "cache", "extra_cache", "out", "o_values", "q_cos_sin", "o_cos_sin")
_NAMES = {
    "cache": "kv.cache", "indices": "kv.indices", "lengths": "kv.lengths", "extra_cache": "extra_kv.cache",
    "extra_indices": "extra_kv.indices", "extra_lengths": "extra_kv.lengths", "q_positions": "q_rope.positions",
    "q_cos_sin": "q_rope.cos_sin", "o_positions": "fp8_out.positions", "o_cos_sin": "fp8_out.cos_sin",
    "o_values": "fp8_out.values", "o_scales": "fp8_out.scales", "q_ready": "signals.q_ready",
    "o_ready": "signals.o_ready", "status": "signals.status",
}  # fmt: skip


def _schema() -> str:
    arguments = []
    for number, (name, kind) in enumerate(typing.get_type_hints(MlaCall).items()):
        tensor = f"Tensor(a{number}!)?" if name in _WRITTEN else "Tensor" if kind is Tensor else "Tensor?"
        arguments.append(f"{ {int: 'SymInt', float: 'float', bool: 'bool'}.get(kind, tensor) } {name}")
    return f"({', '.join(arguments)}) -> ()"


def mla_op(name: str) -> Callable[[Kernel], Kernel]:
    """Registers the decorated launcher as the custom op `namespace::name`."""

    def decorate(kernel: Kernel) -> Kernel:
        def launch(*arguments: Any) -> None:
            call = MlaCall(*arguments)
            check_addresses(call._asdict(), _VECTORISED, _FROM_THE_CALLER, _NAMES)
            kernel(call)

        op = define_op(name, launch, lambda *_: None, _schema(), torch.Tag.needs_exact_strides)

        def forward(call: MlaCall) -> None:
            if needs_dispatcher(tuple(call)):
                op(*call)
            else:
                on_own_device(launch, *call)

        return forward

    return decorate
