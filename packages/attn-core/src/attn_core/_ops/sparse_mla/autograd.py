"""A `sparse_mla` call that autograd records. Any backend's forward goes with any backend's backward."""

from typing import Any

import torch
from torch import Tensor

from attn_core._dispatch.choice import backend_for, implements, resolve
from attn_core._ops.sparse_mla.args import Pool, SparseMlaArgs
from attn_core._ops.sparse_mla.backward import gradients
from attn_core._ops.sparse_mla.backward_args import Demand
from attn_core._ops.sparse_mla.reference import prepared_queries
from attn_core.plugin import caches
from attn_core.plugin.softmax import working_dtype


def learner(inputs: dict[str, Any]) -> str | None:
    """The name of the first input that needs a gradient."""
    if torch.is_grad_enabled():
        for name, x in inputs.items():
            if isinstance(x, Tensor) and x.requires_grad:
                return name
    return None


def check_options(learner: str, call: SparseMlaArgs) -> None:
    for option, is_used in {
        "a quantised kv.cache": call.layout,
        "a quantised extra_kv.cache": call.extra_layout,
        "fp8_out": call.o_values is not None,
        "signals": call.q_ready is not None or call.o_ready is not None,
        "out": call.out is not None,
    }.items():
        if is_used:
            raise ValueError(
                f"{learner} requires gradients, which sparse_mla does not give with {option}; "
                "it takes a call without that, or one under torch.no_grad()"
            )


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        cache: Tensor,
        extra_cache: Tensor | None,
        sink: Tensor | None,
        call: SparseMlaArgs,
        backend: str | None,
        deterministic: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        out = q.new_empty(*q.shape[:2], min(q.shape[2], caches.VALUE_DIM))
        lse, max_logits = (q.new_empty(q.shape[:2], dtype=working_dtype(q)) for _ in range(2))
        call = call._replace(
            q=q, cache=cache, extra_cache=extra_cache, sink=sink, out=out, lse=lse, max_logits=max_logits
        )
        forward = resolve(call, backend)
        pin = backend if backend is not None and implements(backend, "sparse_mla_backward") else None
        ctx.backend, ctx.scale, ctx.deterministic = (
            backend_for(Demand(q, deterministic), pin),
            call.scale,
            deterministic,
        )
        if q.numel():
            forward(call)
        ctx.mark_non_differentiable(lse, max_logits)
        lists = call.indices, call.lengths, extra_cache, call.extra_indices, call.extra_lengths
        ctx.save_for_backward(q, sink, out, lse, cache, *lists)
        return out, lse, max_logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        q, sink, out, lse, cache, indices, lengths, extra_cache, extra_indices, extra_lengths = ctx.saved_tensors
        pools = [Pool(cache, indices, lengths, "")]
        if extra_cache is not None:
            pools.append(Pool(extra_cache, extra_indices, extra_lengths, ""))
        settings = {"scale": ctx.scale, "deterministic": ctx.deterministic, "backend": ctx.backend}
        grad_q, of_pools, grad_sink = gradients(q, pools, sink, (out, lse), grad_out, **settings)
        return grad_q, of_pools[0], None if extra_cache is None else of_pools[1], grad_sink, None, None, None


def recorded(call: SparseMlaArgs, backend: str | None, deterministic: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the lse and the largest logits. `q_rope` runs in PyTorch, which then gives its gradient."""
    q = call.q if call.q_positions is None else prepared_queries(call, slice(None)).to(call.q.dtype)
    inputs = q, call.cache, call.extra_cache, call.sink
    detached = {"q": q.detach(), "cache": call.cache.detach(), "extra_cache": None, "sink": None}
    rest = call._replace(**detached, q_positions=None, q_cos_sin=None, q_norm=True)  # type: ignore[arg-type]
    return _Recorded.apply(*inputs, rest, backend, deterministic or torch.are_deterministic_algorithms_enabled())
