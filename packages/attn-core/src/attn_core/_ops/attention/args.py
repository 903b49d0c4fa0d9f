"""What an implementation of `attention` receives."""

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from attn_core._dispatch.details import constant, sizes_of
from attn_core._ops.attention import recurrence
from attn_core._ops.attention.cells import Mod, disjoint_intervals
from attn_core._ops.attention.common_masks import document_offsets, is_documents
from attn_core._ops.attention.masks import Mask, Prepared, Slices, check_mask, plain, planned
from attn_core._ops.attention.sequences import Sequences, checked_sequences, layout_of, mean_lengths, with_batch_axis
from attn_core._ops.attention.visibility import Visibility, visibility
from attn_core.plugin import Description, checks

T = TypeVar("T")
Window = tuple[int | None, int | None]


def _checked_window(window: Window | None) -> tuple[int, int]:
    """Both sides as ints, -1 standing for no limit."""
    if window is None:
        return -1, -1
    sides = [-1 if side is None else side for side in window] if isinstance(window, (tuple, list)) else []
    if len(sides) != 2 or not all(checks.is_int(side) and side >= -1 for side in sides):
        raise ValueError(
            f"window is {window!r}; it takes (left, right), each a number of keys from 0, or None or -1 for all"
        )
    return int(sides[0]), int(sides[1])


def _checked_scores(
    q: Tensor, batch: int, softcap: float | None, sink: Tensor | None, slopes: Tensor | None, dropout: float
) -> dict[str, Any]:
    heads = q.shape[2]
    if softcap is not None and not (checks.is_real(softcap) and 0 < softcap < torch.inf):
        raise ValueError(f"softcap is {softcap!r}; it takes a finite number above 0, or None")
    if not checks.is_real(dropout) or not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout!r}; it takes a probability from 0, below 1")
    for name, x, shapes in (("sink", sink, [(heads,)]), ("alibi_slopes", slopes, [(heads,), (batch, heads)])):
        if x is not None:
            checks.check_tensor(name, x, checks.FLOATS, q.device)
            if tuple(x.shape) not in shapes:
                raise ValueError(f"{name} has shape {tuple(x.shape)}; it takes {' or '.join(map(str, shapes))}")
    return {
        "softcap": None if softcap is None else float(softcap),
        "sink": None if sink is None else sink.float().contiguous(),
        "alibi_slopes": None if slopes is None else slopes.float().contiguous().expand(batch, -1),
        "dropout": float(dropout),
    }


class AttentionArgs(NamedTuple):
    """A checked call of `attention`. Later releases may add fields, so read them by name.

    An implementation returns `(out, lse)`, of which the second is ignored unless `with_lse`. A field whose feature it
    has not declared keeps its default. Packed tensors have a batch axis of 1.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool = False
    left: int = -1
    """This and `right` are the window's sides. -1 is open."""
    right: int = -1
    with_lse: bool = False
    mask: Mask | None = None
    """A bool tensor has been expanded to [B, H, Sq, Sk]."""
    sequences: Sequences | None = None
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    softcap: float | None = None
    sink: Tensor | None = None
    """fp32 [H]."""
    alibi_slopes: Tensor | None = None
    """fp32 [B, H]."""
    dropout: float = 0.0

    @staticmethod
    def checked(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool = False,
        window: Window | None = None,
        scale: float | None = None,
        mask: Mask | None = None,
        sequences: Sequences | None = None,
        softcap: float | None = None,
        sink: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        dropout: float = 0,
        score_mod: Mod | None = None,
        mask_mod: Mod | None = None,
        return_lse: bool = False,
    ) -> "AttentionArgs":
        """From the arguments of `attention`, and with its errors."""
        q, k, v = checks.autocast_qkv(q, k, v)
        if sequences is not None:
            checks.check_type("sequences", sequences, Sequences)
            if mask is not None:
                raise ValueError("mask is given with sequences; it takes None then, or a mask_mod in its place")
            q = with_batch_axis("q", q, sequences.q_offsets)
            k, v = with_batch_axis("k", k, sequences.k_offsets), with_batch_axis("v", v, sequences.k_offsets)
        checks.check_qkv(q, k, v, any_value_dim=True, any_batch=sequences is not None)
        checks.check_flag("causal", causal)
        checks.check_flag("return_lse", return_lse)
        left, right = _checked_window(window)
        scale = checks.checked_scale(scale, operator.index(q.shape[3]))
        sequences, batch = (None, q.shape[0]) if sequences is None else checked_sequences(sequences, q, k)
        if mask is not None:
            check_mask(mask, full := (q.shape[0], q.shape[2], q.shape[1], k.shape[1]), q.device)
            mask = mask.expand(full) if isinstance(mask, Tensor) else mask
        for name, mod in (("score_mod", score_mod), ("mask_mod", mask_mod)):
            if mod is not None and not callable(mod):
                raise TypeError(f"{name} is {mod!r}; it takes a function or None")
        scores = _checked_scores(q, batch, softcap, sink, alibi_slopes, dropout)
        return AttentionArgs(
            q, k, v, scale, causal, left, right, return_lse, mask, sequences, score_mod, mask_mod, **scores
        )

    @property
    def band(self) -> tuple[int, int]:
        """The window's sides, with `causal` as a right side of 0."""
        return self.left, 0 if self.causal else self.right

    def visibility(self) -> Visibility:
        """All that hides keys, as one function of indices, for kernels that take a mask or a `mask_mod`."""
        return visibility(self.q, self.k, self.v, self.mask, *self.band, self.sequences, self.mask_mod)

    def planned(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, which a prepared mask remembers. The key names the backend, and what else the result depends on."""
        return planned(self.mask, key, make)

    def intervals(self) -> tuple[Tensor, Tensor]:
        """The keys that `Slices` or `Intervals` show each query: low and high bounds that rise along a row.

        Both are [B or 1, H or 1, Sq, N]. Intervals may be empty.
        """
        return disjoint_intervals(self._plain_mask(), self.q.shape[1], self.k.shape[1])

    def documents(self) -> tuple[Tensor, bool]:
        """If the details name such a mask: the offsets of `masks.documents`, and whether it is causal."""
        mask: Slices = self._plain_mask()
        return document_offsets(mask), mask.types is not None

    def _plain_mask(self) -> Any:
        return None if self.mask is None else plain(self.mask)

    def describe(self) -> Description:
        q, k, v, sequences = self.q, self.k, self.v, self.sequences
        batch = q.shape[0] if sequences is None or sequences.q_offsets is None else sequences.q_offsets.shape[0] - 1
        learnable = [x for x in (self.sink, self.alibi_slopes) if x is not None and x.requires_grad]
        features = {
            "gqa": q.shape[2] != k.shape[2],
            "lse": self.with_lse,
            "causal": self.causal,
            "window": self.left >= 0 or self.right >= 0,
            "dense_mask": isinstance(self.mask, Tensor),
            "value_dim": v.shape[3] != q.shape[3],
            "structured_mask": self.mask is not None and not isinstance(self.mask, Tensor),
            "sequences": sequences is not None,
            "softcap": self.softcap is not None,
            "sink": self.sink is not None,
            "alibi": self.alibi_slopes is not None,
            "dropout": self.dropout > 0,
            "score_mod": self.score_mod is not None,
            "mask_mod": self.mask_mod is not None,
        }
        details = (
            *sizes_of(batch, q.shape[2], k.shape[2], *mean_lengths(sequences, q, k, batch)),
            operator.index(v.shape[3]),
            constant(self.dropout),
            layout_of(sequences),
            len(learnable) > 0 and torch.is_grad_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            torch.compiler.is_compiling(),
            "" if self.mask is None else "documents" if is_documents(self.mask) else type(plain(self.mask)).__name__,
            isinstance(self.mask, Prepared),
            recurrence.recurs(self),
        )
        return Description("attention", (q, k, v, *learnable), {"head_dim": q.shape[3]}, features, details)
