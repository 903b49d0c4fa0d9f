"""`vsa_attend`: attention over the kept blocks, plus the gated coarse output."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import Description
from attn_vsa._ops.tiling import Blocks


class AttendArgs(NamedTuple):
    """The first result is the output, shaped as q. An implementation may return more, which callers ignore."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None
    """Multiplies `coarse`. None stands for ones."""
    blocks: Blocks
    indices: Tensor | None
    """As `vsa_select` gives them: no list repeats a block. None stands for every block."""
    scale: float
    coarse: Tensor | None = None
    """From `vsa_select`, of the next three, which are from `vsa_pool`. Gradients include what flows through them."""
    q_means: Tensor | None = None
    k_means: Tensor | None = None
    v_means: Tensor | None = None
    for_backward: bool = False
    heads_first: bool = False
    """The caller would like the output and the gradients to lie in memory as [B, H, S, D]."""
    deterministic: bool = False
    fine_backend: str | None = None
    """The backend of `block_sparse_attention` that the reference calls."""
    int8: bool = False
    """Only for a video, and without gradients."""

    def describe(self) -> Description:
        dims = {"head_dim": self.q.shape[3], "block_size": self.blocks.size}
        return Description("vsa_attend", (self.q, self.k, self.v), dims)

    def _empty_like(self, x: Tensor) -> Tensor:
        batch, tokens, heads, dim = x.shape
        return x.new_empty(batch, heads, tokens, dim).transpose(1, 2) if self.heads_first else x.new_empty(x.shape)

    def empty_results(self) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the lse, and the output without the coarse term if the backward needs that."""
        fine = self.q.new_empty(self.q.shape if self.coarse is not None and self.for_backward else (0,))
        return self._empty_like(self.q), self.q.new_empty(self.q.shape[:3], dtype=torch.float32), fine

    def empty_gradients(self) -> tuple[Tensor, ...]:
        return tuple(
            self.q.new_empty(0) if x is None else self._empty_like(x) for x in (self.q, self.k, self.v, self.gate)
        )
