"""`attention` through PyTorch's FlexAttention, compiled. A plugin offers it as "attn_core.plugin.flex:forward"."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from attn_core.plugin.softmax import join_sink

# Each mix of options is a graph of one function. Beyond its limit, Dynamo would leave the function unfused.
_MOST_GRAPHS = 256


# These two keep our graphs apart from those that a user compiles of PyTorch's functions.
def _block_mask(*args: Any, **options: Any) -> Any:
    return create_block_mask(*args, **options)


def _flex(*args: Any, **options: Any) -> Any:
    return flex_attention(*args, **options)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    compiled = torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS)(torch.compile(function))
    # A backward that reuses its saved tensors' memory would refuse `retain_graph=True`.
    return torch._functorch.config.patch(donated_buffer=False)(compiled)


def _fused(function: Callable[..., Any]) -> Any:
    """Each step is a graph of its own. In torch 2.11, a mask that reads tensors made in the same graph can be wrong."""
    return function if torch.compiler.is_compiling() else _compiled(function)


def forward(args: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes an `attn_core.AttentionArgs`."""
    q, softcap, score_mod, seen, blocks = args.q, args.softcap, args.score_mod, args.visibility(), None
    batch, queries, heads, _ = seen.q.shape
    if seen.is_visible is not None:
        own = batch if seen.by_batch else None, heads if seen.by_head else None
        blocks = _fused(_block_mask)(seen.is_visible, *own, queries, seen.k.shape[1], device=q.device)
    cap = None if softcap is None else q.new_full((), softcap, dtype=torch.float32)
    slopes = None if args.alibi_slopes is None else args.alibi_slopes.contiguous()

    def changed(
        score: torch.Tensor, b: torch.Tensor, h: torch.Tensor, i: torch.Tensor, j: torch.Tensor
    ) -> torch.Tensor:
        if cap is not None:
            score = cap * (score / cap).tanh()
        if slopes is not None:
            score = score - slopes[seen.place(b, h, i, j)[0], h] * seen.ahead(b, h, i, j).abs()
        return score if score_mod is None else score_mod(score, *seen.place(b, h, i, j))

    is_plain = cap is None and slopes is None and score_mod is None
    # In torch 2.11, the kernel that it chooses for few queries gave a wrong lse under a window.
    out, aux = _fused(_flex)(
        seen.q.transpose(1, 2).contiguous(),
        seen.k.transpose(1, 2).contiguous(),
        seen.v.transpose(1, 2).contiguous(),
        None if is_plain else changed,
        blocks,
        args.scale,
        enable_gqa=True,
        kernel_options={"FORCE_USE_FLEX_ATTENTION": True},
        return_aux=AuxRequest(lse=True),
    )
    if not torch.compiler.is_compiling() and (function := getattr(out.grad_fn, "_forward_cls", None)):
        function.metadata.bw_donated_idxs = []  # compiled without donation it is None, which PyTorch takes for some
    out, lse = out.transpose(1, 2), aux.lse.transpose(1, 2)
    if args.sink is not None:
        share, lse = join_sink(lse, args.sink)
        out = (out * share).to(out.dtype)
    return out.reshape(*q.shape[:3], -1).contiguous(), lse.detach().reshape(q.shape[:3]).contiguous()
