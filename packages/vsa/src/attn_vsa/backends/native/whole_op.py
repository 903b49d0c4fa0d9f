"""All of VSA as one custom op. The kernels read and write the caller's token order, so nothing is tiled or padded.

The blocks are those of a video (`prefix`, `grid` and `tile`), or runs of tokens that the caller has padded
(`q_lengths` and `k_lengths`; the three sequences are then empty).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_core._custom_ops import define_op, refuse_gradients
from attn_vsa import _coarse
from attn_vsa._tiling import count_blocks
from attn_vsa.backends.layout import aligned
from attn_vsa.backends.native import kernels
from attn_vsa.backends.native.sm90_schedule import TILE

Tensors4 = tuple[Tensor, Tensor, Tensor, Tensor]
Tensors8 = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


class _Blocks:
    """A call's blocks, described on the device."""

    def __init__(
        self, device: torch.device, q_lengths: Tensor | None, k_lengths: Tensor | None,
        prefix: Sequence[int], grid: Sequence[int], tile: Sequence[int], size: int,
    ) -> None:  # fmt: skip
        self.size, self.table, self.video, self.prefix_blocks = size, None, None, 0
        if q_lengths is None or k_lengths is None:
            self.prefix_blocks, video_blocks = count_blocks(prefix, grid, tile)
            q_lengths = k_lengths = torch.empty(self.prefix_blocks + video_blocks, dtype=torch.int32, device=device)
            self.table, self.video = q_lengths.new_empty(len(q_lengths) * size // TILE, 4), (sum(prefix), *grid, *tile)
            kernels.image_of(device).describe_tiles(self.table, self.video, size, q_lengths, prefix)
        self.q_lengths, self.k_lengths = q_lengths, k_lengths

    def means(self, x: Tensor, lengths: Tensor) -> Tensor:
        means = x.new_empty(x.shape[0], x.shape[2], len(lengths), x.shape[3], dtype=torch.float32)
        kernels.image_of(x.device).block_means(x, self.table, self.video, self.size, lengths, means)
        return means

    def pattern(self, indices: Tensor) -> kernels.Pattern:
        dense_blocks = self.prefix_blocks if indices.shape[3] else len(self.q_lengths)
        return kernels.Pattern(self.table, self.video, self.size, self.k_lengths, indices, None, dense_blocks)


def _empty_like(x: Tensor, heads_first: bool) -> Tensor:
    batch, tokens, heads, dim = x.shape
    return x.new_empty(batch, heads, tokens, dim).transpose(1, 2) if heads_first else x.new_empty(x.shape)


def _empty_lists(q: Tensor, q_blocks: int, k_blocks: int, prefix_blocks: int, topk: int) -> Tensor:
    """Lists of width 0 stand for every block. No branch, since torch.compile would guard on it."""
    width = (prefix_blocks + topk) * (1 - topk // k_blocks)
    return q.new_empty(q.shape[0], q.shape[2], q_blocks, width, dtype=torch.int32)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, q_lengths: Tensor | None, k_lengths: Tensor | None,
    prefix: Sequence[int], grid: Sequence[int], tile: Sequence[int], block_size: int, scale: float,
    adds_coarse: bool, heads_first: bool, topk: int, for_backward: bool,
) -> Tensors8:  # fmt: skip
    """`out`, then what the backward needs. Without `adds_coarse`, the last five are empty."""
    q, k, v, gate = aligned(q), aligned(k), aligned(v), None if gate is None else aligned(gate)
    blocks = _Blocks(q.device, q_lengths, k_lengths, prefix, grid, tile, block_size)
    lead = blocks.prefix_blocks
    indices = _empty_lists(q, len(blocks.q_lengths) - lead, len(blocks.k_lengths) - lead, lead, topk)

    coarse_stage: list[Tensor] = []
    if adds_coarse or indices.numel():
        q_means, k_means = blocks.means(q, blocks.q_lengths), blocks.means(k, blocks.k_lengths)
        if adds_coarse:
            coarse_stage = [q_means, k_means, blocks.means(v, blocks.k_lengths), q_means.new_empty(q_means.shape)]
        for first, last in _coarse.row_chunks(0 if adds_coarse else lead, q_means.shape[2]):
            scores = _coarse.block_scores(q_means[:, :, first:last], k_means, scale)
            if indices.numel() and last > lead:
                lists = indices[:, :, max(first - lead, 0) : last - lead]
                kernels.image_of(q.device).top_blocks(scores[:, :, max(lead - first, 0) :], lead, lists)
            if adds_coarse:
                coarse_stage[3][:, :, first:last] = _coarse.coarse_output(scores, coarse_stage[2])
            del scores

    out, lse = _empty_like(q, heads_first), q.new_empty(q.shape[:3], dtype=torch.float32)
    fine = q.new_empty(q.shape) if adds_coarse and for_backward else None
    kernels.attend(
        q, k, v, blocks.pattern(indices), scale, out, lse, coarse_stage[3] if adds_coarse else None, gate, fine
    )
    q_means, k_means, v_means, coarse = coarse_stage or [lse.new_empty(0) for _ in range(4)]
    return out, lse, indices, q.new_empty(0) if fine is None else fine, q_means, k_means, v_means, coarse


def _fake_forward(
    q: Tensor, k: Tensor, _v: Tensor, _gate: Tensor | None, q_lengths: Tensor | None, k_lengths: Tensor | None,
    prefix: Sequence[int], grid: Sequence[int], tile: Sequence[int], _block_size: int, _scale: float,
    adds_coarse: bool, heads_first: bool, topk: int, for_backward: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    if q_lengths is None or k_lengths is None:
        lead, q_blocks = count_blocks(prefix, grid, tile)
        k_blocks = q_blocks
    else:
        lead, q_blocks, k_blocks = 0, q_lengths.shape[0], k_lengths.shape[0]
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    by_block = [
        lse.new_empty((x.shape[0], x.shape[2], lead + blocks, x.shape[3]) if adds_coarse else (0,))
        for x, blocks in ((q, q_blocks), (k, k_blocks), (k, k_blocks), (q, q_blocks))
    ]
    fine = q.new_empty(q.shape if adds_coarse and for_backward else (0,))
    return _empty_like(q, heads_first), lse, _empty_lists(q, q_blocks, k_blocks, lead, topk), fine, *by_block


def _backward(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, q_lengths: Tensor | None, k_lengths: Tensor | None,
    lse: Tensor, indices: Tensor, fine: Tensor, q_means: Tensor, k_means: Tensor, v_means: Tensor, coarse: Tensor,
    grad_out: Tensor, prefix: Sequence[int], grid: Sequence[int], tile: Sequence[int], block_size: int, scale: float,
    adds_coarse: bool, heads_first: bool,
) -> Tensors4:  # fmt: skip
    """The gradients of q, k, v and gate; without a gate, the last is empty."""
    blocks = _Blocks(q.device, q_lengths, k_lengths, prefix, grid, tile, block_size)
    pattern, grad_out = blocks.pattern(indices), aligned(grad_out)
    grad_gate = q.new_empty(0) if gate is None else _empty_like(gate, heads_first)
    by_block: tuple[Tensor | None, ...] = (None, None, None)
    if adds_coarse:
        grad_coarse = coarse.new_empty(coarse.shape)
        gates = (None, None) if gate is None else (aligned(gate), grad_gate)
        statistics = kernels.row_statistics(grad_out, fine, lse, pattern, coarse, gates[0], gates[1], grad_coarse)
        of_means = _coarse.coarse_gradients(grad_coarse, coarse, q_means, k_means, v_means, scale)
        lengths = (blocks.q_lengths, blocks.k_lengths, blocks.k_lengths)
        by_block = tuple(x.div_(each.clamp(min=1)[:, None]) for x, each in zip(of_means, lengths, strict=True))
    else:
        statistics = kernels.row_statistics(grad_out, fine, lse, pattern)

    grads = _empty_like(q, heads_first), _empty_like(k, heads_first), _empty_like(v, heads_first)
    kernels.differentiate(aligned(q), aligned(k), aligned(v), pattern, scale, grad_out, statistics, grads, by_block)
    return *grads, grad_gate


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    heads_first = rest[-1]
    return tuple(q.new_empty(0) if x is None else _empty_like(x, heads_first) for x in (q, k, v, gate))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensors8) -> None:
    out, lse, indices, fine, *by_block = output
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[6:13]
    ctx.save_for_backward(*inputs[:6], lse, indices, fine if inputs[11] else out, *by_block)


def _differentiate(ctx: Any, grad_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 15
    saved = ctx.saved_tensors
    *grads, grad_gate = _backward_op(*saved, grad_out, *ctx.options)
    return *grads, None if saved[3] is None else grad_gate, *[None] * 11


_forward_op = define_op("attn_vsa::sm90_whole_forward", _forward, _fake_forward)
_backward_op = define_op("attn_vsa::sm90_whole_backward", _backward, _fake_backward)
torch.library.register_autograd("attn_vsa::sm90_whole_forward", _differentiate, setup_context=_save)
refuse_gradients("attn_vsa::sm90_whole_backward")


def whole_op(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, *, block_size: int, topk: int, scale: float,
    adds_coarse: bool, prefix: Sequence[int] = (), grid: Sequence[int] = (), tile: Sequence[int] = (),
    q_lengths: Tensor | None = None, k_lengths: Tensor | None = None, heads_first: bool = False,
) -> Tensor:  # fmt: skip
    """Lengths are contiguous int32. With `heads_first`, the result and the gradients lie in memory as [B, H, S, D]."""
    for_backward = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, gate))
    results: Tensors8 = _forward_op(
        q, k, v, gate, q_lengths, k_lengths, prefix, grid, tile, block_size, scale,
        adds_coarse, heads_first, topk, for_backward,
    )  # fmt: skip
    return results[0]
