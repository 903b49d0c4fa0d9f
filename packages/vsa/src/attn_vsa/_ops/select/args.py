"""`vsa_select`: the key blocks that each query block keeps, and attention between the blocks' means."""

from typing import NamedTuple

import torch

from attn_core.plugin import Description


class SelectArgs(NamedTuple):
    """The first result is int32 [B, H, query blocks after the prefix, prefix_blocks + topk], each list ascending.

    With `v_means` the second is the coarse output, [B, H, query blocks, D]; otherwise it is empty.
    """

    q_means: torch.Tensor
    k_means: torch.Tensor
    v_means: torch.Tensor | None
    prefix_blocks: int
    topk: int | None
    """None asks for no lists, which then have a width of 0."""
    scale: float

    def describe(self) -> Description:
        return Description("vsa_select", (self.q_means,))

    def empty_results(self) -> tuple[torch.Tensor, torch.Tensor]:
        (batch, heads, blocks, _), width = (
            self.q_means.shape,
            0 if self.topk is None else self.prefix_blocks + self.topk,
        )
        indices = self.q_means.new_empty(batch, heads, blocks - self.prefix_blocks, width, dtype=torch.int32)
        return indices, self.q_means.new_empty((0,) if self.v_means is None else self.q_means.shape)
