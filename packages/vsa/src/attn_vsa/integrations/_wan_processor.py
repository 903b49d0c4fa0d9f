"""Wan's self-attention with VSA in place of dense attention, as a diffusers attention processor."""

import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from attn_core.plugin.softmax import working_dtype
from attn_vsa._attention import video_sparse_attention
from attn_vsa._ops.tiling import Triple
from attn_vsa.distributed import ulysses_attention
from attn_vsa.integrations import _wan_gates


class Step(NamedTuple):
    """The settings of one forward pass. They travel with the rotary tables, which reach every self-attention, so a
    block that activation checkpointing recomputes later still sees its own."""

    grid: Triple
    topk: int
    """In place of the sparsity, since a compiled block can leave an int open without breaking its graph."""
    tile: Triple
    backend: str | None


def hide_step(attn: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A forward pre-hook. Other processors take only the two tables."""
    if isinstance(attn.processor, WanVsaProcessor) or len(args) < 4 or args[3] is None:
        return None
    return *args[:3], args[3][:2]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = cos[..., 0::2], sin[..., 1::2]
    if not torch.compiler.is_compiling():  # three passes in place of eight; Inductor cannot fuse complex numbers
        pairs = torch.view_as_complex(x.to(working_dtype(x)).contiguous().unflatten(-1, (-1, 2)))
        turns = torch.complex(cos.to(working_dtype(x)), sin.to(working_dtype(x)))
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2).to(x.dtype)


class WanVsaProcessor:
    def __init__(self, block: Any) -> None:
        self._block = block
        self.replaced = block.attn1.processor
        # diffusers sets this when it enables context parallelism, on processors that have it.
        self._parallel_config = getattr(self.replaced, "_parallel_config", None)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor, Step] | None = None,
    ) -> Tensor:
        if encoder_hidden_states is not None or attention_mask is not None or len(rotary_emb or ()) != 3:
            raise ValueError(
                "VSA serves unmasked self-attention inside the transformer's own forward, which knows the grid"
            )
        cos, sin, step = cast(tuple[Tensor, Tensor, Step], rotary_emb)

        def heads(x: Tensor) -> Tensor:
            return x.unflatten(2, (attn.heads, -1))

        if attn.fused_projections:
            q, k, v = attn.to_qkv(hidden_states).chunk(3, dim=-1)
        else:
            q, k, v = attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states)
        q, k = _rotated(heads(attn.norm_q(q)), cos, sin), _rotated(heads(attn.norm_k(k)), cos, sin)
        projection = getattr(self._block, _wan_gates.NAME, None)
        gate = None if projection is None else heads(projection(hidden_states))

        if parallel := getattr(self._parallel_config, "context_parallel_config", None):
            mesh = parallel._flattened_mesh
            share, rest = divmod(math.prod(step.grid), mesh.size())
            lengths = [share + (rank < rest) for rank in range(mesh.size())]
            out = ulysses_attention(q, k, heads(v), gate=gate, group=mesh, lengths=lengths, **step._asdict())
        else:
            out = video_sparse_attention(q, k, heads(v), gate=gate, **step._asdict())
        return attn.to_out[1](attn.to_out[0](out.flatten(2).to(q.dtype)))


def restore_processor(block: Any) -> None:
    if isinstance(processor := block.attn1.processor, WanVsaProcessor):
        if hasattr(processor.replaced, "_parallel_config"):
            processor.replaced._parallel_config = processor._parallel_config
        block.attn1.set_processor(processor.replaced)
