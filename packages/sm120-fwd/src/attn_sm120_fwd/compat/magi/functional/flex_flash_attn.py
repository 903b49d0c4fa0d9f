"""Attention under slices, without a batch axis. A cell that two slices cover counts once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attn_core import masks
from attn_core.plugin import checks, stand_ins
from attn_sm120_fwd.compat import _repeatable

__all__ = ["ffa_fa4_func", "flex_flash_attn_func"]


@dataclass(frozen=True)
class AttnForwardMeta:
    lse: Tensor
    """fp32 [Tq, H]."""
    max_logits: None = None


def _index_mask(indices: Tensor, q: Tensor, k: Tensor) -> masks.BlockLists:
    """The indices are rows of k with its heads flattened: token t has head h in row `t * kv_heads + h`."""
    checks.check_tensor("index_attn_indices", indices, (torch.int32,), q.device)
    if indices.ndim != 3 or indices.shape[:2].numel() != len(q) * k.shape[1] or k.shape[1] not in (1, indices.shape[1]):
        raise ValueError(
            f"index_attn_indices has shape {tuple(indices.shape)}; it takes [{len(q)}, {k.shape[1]}, topk]"
        )
    return masks.BlockLists(indices.flatten(0, 1)[None, None], None, (1, 1))


def _sink_logits(sink: Tensor, layout: str, q: Tensor) -> Tensor:
    """All of a row's sinks as one."""
    checks.check_tensor("sink", sink, checks.FLOATS, q.device)
    if layout not in ("sh", "ssh"):
        raise ValueError(f"sink_layout is {layout!r}; it takes 'sh' or 'ssh'")
    if sink.ndim != len(layout) or sink.shape[-1] != q.shape[1] or (layout == "ssh" and len(sink) != len(q)):
        raise ValueError(
            f"sink has shape {tuple(sink.shape)}; it takes [{f'{len(q)}, ' * (layout == 'ssh')}n, {q.shape[1]}]"
        )
    return sink.float().logsumexp(-2)


@stand_ins.beside(stand_ins.or_theirs)
def flex_flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_ranges: Tensor | None = None,
    k_ranges: Tensor | None = None,
    attn_type_map: Tensor | None = None,
    *,
    index_attn_indices: Tensor | None = None,
    q_block_size: int = 1,
    k_block_size: int = 1,
    sink: Tensor | None = None,
    sink_layout: str = "sh",
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
    disable_fwd_atomic_reduction: bool = False,
    disable_bwd_dkv_atomic_reduction: bool = False,
    ref_block_size: object = None,
    max_seqlen_q: int | None = None,
    auto_range_merge: bool = False,
    swap_ab: bool = False,
    pack_gqa: bool = False,
    cat_gqa: bool = False,
    sparse_load: bool = False,
    index_attn: bool = False,
    swap_bwd_qk_loop: bool = False,
    return_max_logits: bool = False,
) -> tuple[Tensor, AttnForwardMeta]:
    """The options that steer execution are not used."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.check_tensor(name, x, checks.FLOATS, None)
        if x.ndim != 3:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it takes [tokens, heads, head_dim]")
    if return_max_logits:
        raise stand_ins.UnimplementedError("return_max_logits is True; it takes only False here")
    mask: masks.Slices | masks.BlockLists
    if index_attn_indices is not None and q_ranges is None and (q_block_size, k_block_size) == (1, 1):
        mask = _index_mask(index_attn_indices, q, k)
    elif index_attn_indices is None and q_ranges is not None and k_ranges is not None:
        mask = masks.Slices(q_ranges, k_ranges, attn_type_map)
    else:
        raise ValueError("the mask takes either q_ranges and k_ranges, or index_attn_indices with block sizes of 1")
    logits = None if sink is None else _sink_logits(sink, sink_layout, q)
    flattens_heads = index_attn_indices is not None and k.shape[1] > 1
    by_row = logits if sink_layout == "ssh" or flattens_heads else None
    if by_row is not None and torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, by_row)):
        raise stand_ins.UnimplementedError(
            f"sink_layout is {sink_layout!r}{' with indices for several KV heads' * flattens_heads}, which gives no "
            "gradients; call it under torch.no_grad()"
        )

    shape = q.shape[:2]
    if flattens_heads:
        checks.check_qkv(q[None], k[None], v[None])
        q, k, v = (x.unflatten(1, (k.shape[1], -1)).flatten(0, 1) for x in (q, k, v))
    head_sink = logits if by_row is None else None
    out, lse = _repeatable.attention(
        q[None],
        k[None],
        v[None],
        mask=mask,
        scale=softmax_scale,
        softcap=softcap or None,
        sink=head_sink,
        deterministic=deterministic,
        return_lse=True,
    )
    out, lse = out.view(*shape, out.shape[3]), lse.view(shape)
    if by_row is not None:
        out, lse = (out * (lse - by_row).sigmoid().nan_to_num(0)[..., None]).to(out.dtype), lse.logaddexp(by_row)
    return out, AttnForwardMeta(lse)


def ffa_fa4_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_ranges: Tensor,
    k_ranges: Tensor,
    attn_type_map: Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    deterministic: bool = False,
    reuse_attn_arg: bool = False,
) -> tuple[Tensor, Tensor]:
    out, meta = flex_flash_attn_func(
        q,
        k,
        v,
        q_ranges,
        k_ranges,
        attn_type_map,
        softmax_scale=softmax_scale,
        softcap=softcap,
        deterministic=deterministic,
    )
    return out, meta.lse
