"""The portable backend: launchers of the Triton kernels. Triton is imported at the first launch.

An absent tensor is passed as None, which removes its code from the kernel.
"""

import math

import torch

from attn_core import SparseMlaArgs
from attn_core.plugin import caches, custom_op
from attn_sparse_mla_v4._backends.schedule import schedule
from attn_sparse_mla_v4._backends.triton import tuning


def _pool(cache: torch.Tensor | None, indices: torch.Tensor | None, lengths: torch.Tensor | None) -> tuple[object, ...]:
    if cache is None or indices is None or not cache.numel() or not indices.numel():
        return (None, 0, 0, 1, 0, None, 0, 0, None, 1, 0, 0)
    # The stride of a single page or row may be anything, which would hide the others' alignment.
    page_stride, row_stride = (cache.stride(axis) * (cache.shape[axis] > 1) for axis in (0, 1))
    slots = min(cache.shape[0] * cache.shape[1], 2**31 - 1)
    tokens = (1, 0, 0) if lengths is None else (lengths.shape[1], *lengths.stride())
    return (
        cache,
        page_stride,
        row_stride,
        cache.shape[1],
        slots,
        indices,
        indices.stride(0),
        indices.shape[1],
        lengths,
        *tokens,
    )


def _rotation(positions: torch.Tensor | None, cos_sin: torch.Tensor | None) -> tuple[object, ...]:
    return (None, None, 0, 0) if cos_sin is None else (positions, cos_sin, len(cos_sin), cos_sin.stride(0))


def _results(call: SparseMlaArgs) -> tuple[object, ...]:
    out = (None, 0, 0) if call.out is None else (call.out, *call.out.stride()[:2])
    fp8: tuple[object, ...] = (None, 0, 0, None, 0, 0, 0, 1)
    if call.o_values is not None and call.o_scales is not None:
        values, scales = call.o_values.view(torch.uint8), call.o_scales
        fp8 = (values, *values.stride()[:2], scales, *scales.stride(), values.shape[2] // caches.VALUE_DIM)
    return call.sink, call.lse, call.max_logits, *out, *fp8, *_rotation(call.o_positions, call.o_cos_sin)


@custom_op("attn_sparse_mla_v4::triton_forward")
def forward(call: SparseMlaArgs) -> None:
    from attn_sparse_mla_v4._backends.triton.kernels import attention, results, signals

    q, (rows, heads, dim) = call.q, call.q.shape
    if call.q_ready is not None and call.ready_rows < rows:
        flags = call.ready_rows // call.rows_per_flag, (rows - 1) // call.rows_per_flag + 1
        signals.await_flags[(1,)](call.q_ready, call.status, *flags, min(call.timeout * 1e9, 1e18), num_warps=1)

    configs = tuning.attention(q, call.q_positions is not None)
    blocks, group_heads, splits, *partials = schedule(call, tuple(configs))
    config = next(config for tiling, config in configs.items() if tiling.heads == group_heads)
    attention.attend[(blocks,)](
        q,
        *q.stride()[:2],
        *_rotation(call.q_positions, call.q_cos_sin),
        call.q_eps,
        call.scale * math.log2(math.e),
        *_pool(call.cache, call.indices, call.lengths),
        *_pool(call.extra_cache, call.extra_indices, call.extra_lengths),
        *_results(call),
        *partials,
        rows,
        heads,
        splits,
        DIM=dim,
        LAYOUT=call.layout,
        X_LAYOUT=call.extra_layout,
        Q_NORM=call.q_norm,
        O_BLOCK=call.o_block,
        **config,
    )
    if splits > 1:
        results.merge[(rows * heads,)](*_results(call), *partials, heads, splits, SPLITS=8, O_BLOCK=call.o_block)
    call.raise_output_flags()
