"""`vsa_pool`: the mean of each block of tokens."""

from typing import NamedTuple

from torch import Tensor

from attn_core.plugin import Description, softmax
from attn_vsa._ops.tiling import Blocks


class PoolArgs(NamedTuple):
    """The results are the tensors' means, [B, heads, blocks, D] in at least fp32. Without v, the last is empty."""

    q: Tensor
    k: Tensor
    v: Tensor | None
    blocks: Blocks

    def describe(self) -> Description:
        return Description("vsa_pool", (self.q,), {"head_dim": self.q.shape[3], "block_size": self.blocks.size})

    def empty_results(self) -> tuple[Tensor, ...]:
        q_blocks, k_blocks = self.blocks.counts()
        inputs = ((self.q, q_blocks), (self.k, k_blocks), (self.v, k_blocks))
        shapes = [(0,) if x is None else (x.shape[0], x.shape[2], count, x.shape[3]) for x, count in inputs]
        return tuple(self.q.new_empty(shape, dtype=softmax.working_dtype(self.q)) for shape in shapes)
