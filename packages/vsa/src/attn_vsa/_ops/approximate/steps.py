"""The steps that a backend supplies, and what passes between them. They see one sample, and some of its heads.

Logits leave out each query's product with `Moments.k_mean`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from attn_core import BlockSparseArgs

Packed = TypeVar("Packed")
"""What a backend keeps of the keys and values in the order of their blocks."""

ROWS, CHANNEL_GROUPS = 256, 4
"""The error is measured on so many rows. Each quarter of them stands for a quarter of the channels."""
QUERY_SHARE = 0.5
"""How far queries count in sorting, beside keys, when both have the same spread."""
SAMPLES = 256
"""So many tokens give the moments."""


class Moments(NamedTuple):
    """Of the channels. Each is contiguous fp32 [B, Hkv, D]. The queries of a group count together."""

    q_mean: Tensor
    q_variance: Tensor
    k_mean: Tensor
    """Softmax does not change if every key loses it, and the rest takes fewer bits."""
    balance: Tensor
    """q is multiplied and k divided by it before they are quantised, so that both share a large channel's burden."""


class Grouped(NamedTuple):
    q: Tensor
    """[1, video tokens, H, D]."""
    k: Tensor
    """[1, L, Hkv, D], as is v."""
    v: Tensor
    query_order: Tensor
    """int32 [H, video tokens]. -1 marks rows that are left alone."""
    key_order: Tensor
    """int32 [Hkv, key blocks x 64]. -1 fills the end of a block."""
    lengths: Tensor
    """int32 [key blocks]."""
    text_blocks: int
    """So many leading key blocks hold the prefix and the suffix."""
    moments: Moments
    scale: float


class Pooled(NamedTuple):
    """A skipped block joins the softmax with the logit `scale * q . key + bias`, and its value.

    Its keys and values are averaged with the weights that the mean query gives them, so for that query nothing is lost.
    The bias also has a share of the logits' variance within the block.
    """

    keys: Tensor
    """[Hkv, key blocks, D], as is `values`."""
    values: Tensor
    bias: Tensor
    """[Hkv, key blocks]. A backend may fold the scale into the keys, and choose the base and padding of this."""
    covariance: Tensor
    """[Hkv, D, D]. To first order, another query moves a pooled value by `(q - q_mean) @ covariance`."""


class Sample(NamedTuple):
    tokens: Tensor
    """int64 [ROWS], within the video."""
    slots: Tensor
    """int32 [H, video tokens]: where each token stands in the order of the queries."""
    exact: Tensor
    """fp32 [ROWS, H, D]: their rows of dense attention."""


@dataclass(frozen=True)
class Steps(Generic[Packed]):
    moments: Callable[[Tensor, Tensor], Moments]
    """Of q and k."""
    sort: Callable[[Tensor, Tensor], Tensor]
    """From q and k, with one head each for a KV head, to int32 [Hkv, N]: an order with blocks of similar tokens."""
    pack: Callable[[Grouped], Packed]
    score: Callable[[Grouped, Packed], Tensor]
    """fp32 [H, query blocks, key blocks]. A pair is computed exactly if its score is above its head's threshold.

    Blocks of text come first, and then each block with itself: a few rows may look at nothing but their own token,
    which neither a pooled block nor a sample would show.
    """
    measure: Callable[[Grouped, Packed, Tensor, Tensor, Sample], Tensor]
    """From the scores and [H, LEVELS] thresholds to each row's squared error in its channels, [H, ROWS, LEVELS]."""
    attend: Callable[[Grouped, Packed, Tensor, Tensor, Tensor], None]
    """From the scores and [H, 1] thresholds. It writes the video's rows to the last argument."""
    block_sparse: Callable[[BlockSparseArgs], tuple[Tensor, Tensor]]
    """For all that is dense."""
