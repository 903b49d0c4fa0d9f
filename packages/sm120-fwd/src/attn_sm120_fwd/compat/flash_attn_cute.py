"""FlashAttention-4's forward functions, which always return `(out, lse)`."""

import sys
from types import ModuleType
from typing import Any

from torch import Tensor

from attn_core import Sequences, _stand_in, attention

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "install"]

Window = tuple[int | None, int | None]
_REFUSED = {
    "qv": "",
    "gather_kv_indices": "; attn_core.sparse_mla has that",
    "score_mod": "; attn_core.attention takes one in FlexAttention's form",
    "mask_mod": "; attn_core.attention takes one in FlexAttention's form",
    "block_sparse_tensors": "; attn_core.attention takes a masks.BlockLists",
}


def install() -> None:
    """Makes `import flash_attn.cute` give these functions. If the library is installed, its others keep working."""
    parent = _stand_in.real_module("flash_attn") or sys.modules.setdefault("flash_attn", ModuleType("flash_attn"))
    _stand_in.install("flash_attn.cute", __name__, ())
    setattr(parent, "cute", sys.modules["flash_attn.cute"])  # noqa: B010


def _attend(given: dict[str, Any], sequences: Sequences | None) -> tuple[Tensor, Tensor | None]:
    for name, advice in _REFUSED.items():
        if given[name] is not None:
            raise ValueError(f"{name} is a {type(given[name]).__name__}; it takes only None here{advice}")
    result = attention(
        given["q"], given["k"], given["v"], causal=given["causal"], window=given["window_size"],
        scale=given["softmax_scale"], sink=given["learnable_sink"], softcap=given["softcap"] or None,
        sequences=sequences, return_lse=given["return_lse"],
    )  # fmt: skip
    return (result, None) if isinstance(result, Tensor) else (result[0], result[1].mT.contiguous())


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, qv: None = None, gather_kv_indices: None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (None, None),
    learnable_sink: Tensor | None = None, softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, score_mod: None = None, score_mod_bwd: object = None, mask_mod: None = None,
    aux_tensors: object = None, aux_scalars: object = None, block_sparse_tensors: None = None,
    block_sparse_tensors_bwd: object = None, return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """A window side of -1 is open, like None. The options that steer execution are not used."""
    return _attend(locals(), None)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, qv: None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    gather_kv_indices: None = None, page_table: Tensor | None = None, softmax_scale: float | None = None,
    causal: bool = False, window_size: Window = (None, None), learnable_sink: Tensor | None = None,
    softcap: float = 0.0, num_splits: int = 1, *, pack_gqa: bool | None = None, deterministic: bool = False,
    score_mod: None = None, score_mod_bwd: object = None, mask_mod: None = None, aux_tensors: object = None,
    aux_scalars: object = None, block_sparse_tensors: None = None, return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Any page size works."""
    sequences = Sequences(
        q_offsets=cu_seqlens_q, k_offsets=cu_seqlens_k, q_lengths=seqused_q, k_lengths=seqused_k, page_table=page_table
    )
    return _attend(locals(), sequences)
