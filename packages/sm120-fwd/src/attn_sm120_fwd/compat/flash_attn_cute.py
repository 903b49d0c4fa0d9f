"""FlashAttention-4's functions, which always return `(out, lse)`."""

import operator
from typing import Any

from torch import Tensor

from attn_core import Sequences
from attn_core.plugin import stand_ins, without_backward
from attn_sm120_fwd._stand_ins import FLASH_ATTN_CUTE
from attn_sm120_fwd.compat import _bounds, _repeatable

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "install"]

Window = tuple[int | None, int | None]
_IN_FLEX_FORM = "; attn_core.attention takes one in FlexAttention's form"
_REFUSED = {
    "qv": "",
    "gather_kv_indices": "; attn_core.sparse_mla has that",
    "score_mod": _IN_FLEX_FORM,
    "score_mod_bwd": "",
    "mask_mod": _IN_FLEX_FORM,
    "block_sparse_tensors": "; attn_core.attention takes a masks.BlockLists",
    "block_sparse_tensors_bwd": "",
    "scales": "",
}


install = FLASH_ATTN_CUTE.install


def _attend(given: dict[str, Any], sequences: Sequences | None) -> tuple[Tensor, Tensor | None]:
    for name, advice in _REFUSED.items():
        if given.get(name) is not None:
            raise stand_ins.UnimplementedError(
                f"{name} is a {type(given[name]).__name__}; it takes only None here{advice}"
            )
    q, k, v, window = given["q"], given["k"], given["v"], given["window_size"]
    if isinstance(window, (Tensor, tuple, list)):
        window = tuple(operator.index(side) if isinstance(side, Tensor) else side for side in window)
        if any(isinstance(side, int) and side < -1 for side in window):
            raise stand_ins.UnimplementedError(
                f"window_size is {window}; each side takes a number of keys, or None or -1 here"
            )
    if isinstance(q, Tensor) and q.element_size() == 1:
        raise stand_ins.UnimplementedError(f"q has dtype {q.dtype}; it takes 16 bits or more here")
    result = _repeatable.attention(
        q,
        k,
        v,
        causal=bool(given["causal"]),
        window=window,
        scale=given["softmax_scale"],
        sink=given["learnable_sink"],
        softcap=given["softcap"] or None,
        sequences=sequences,
        deterministic=given["deterministic"],
        return_lse=given["return_lse"],
    )
    out, lse = (result, None) if isinstance(result, Tensor) else (result[0], result[1].mT.contiguous())
    if sequences is not None:
        out, lse = _bounds.checked(out, lse, q, k, sequences, window and window[0], "page_table")
    # The library's lse has a gradient.
    return out, None if lse is None else without_backward("The lse of attention", lse, q, k)


@stand_ins.beside(stand_ins.or_theirs)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: None = None,
    gather_kv_indices: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: None = None,
    score_mod_bwd: None = None,
    mask_mod: None = None,
    aux_tensors: object = None,
    aux_scalars: object = None,
    block_sparse_tensors: None = None,
    block_sparse_tensors_bwd: None = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: object = None,
    scales: None = None,
) -> tuple[Tensor, Tensor | None]:
    """A window side of -1 is open, like None. The options that steer execution are not used."""
    return _attend(locals(), None)


@stand_ins.beside(stand_ins.or_theirs)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: None = None,
    score_mod_bwd: None = None,
    mask_mod: None = None,
    block_sparse_tensors: None = None,
    aux_tensors: object = None,
    aux_scalars: object = None,
    return_lse: bool = False,
    scheduler_metadata: object = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: object = None,
    scales: None = None,
) -> tuple[Tensor, Tensor | None]:
    """Any page size works."""
    sequences = Sequences(
        q_offsets=cu_seqlens_q, k_offsets=cu_seqlens_k, q_lengths=seqused_q, k_lengths=seqused_k, page_table=page_table
    )
    return _attend(locals(), sequences)
