"""`attn_core.attention` as an attention implementation of transformers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn_core import attention
from attn_core.plugin import checks
from attn_sm120_fwd.integrations._lazy_mask import LazyMask, lazy_mask, options_of

__all__ = ["register"]

_NAME = "attn_kernels"
# Models hand attention whatever they were called with. These say nothing that the mask does not.
_NOT_FOR_ATTENTION = frozenset(
    (
        "cache_position",
        "deterministic",
        "encoder_hidden_states",
        "image_grid_thw",
        "image_sizes",
        "interpolate_pos_encoding",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "pixel_values",
        "position_ids",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
        "use_cache",
        "video_grid_thw",
    )
)
_lacking: dict[tuple[str, str], bool] = {}


def register() -> str:
    """Returns the name to pass as `attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _forward)
    # Without a mask function of the same name, padding would be lost.
    AttentionMaskInterface.register(_NAME, _mask)
    return _NAME


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


@torch.compiler.assume_constant_result
def _models_lack(attribute: str, module_name: str) -> bool:
    """Whether there are models beside this Python module, and none of them has the attribute."""
    from transformers import PreTrainedModel

    if (attribute, folder := module_name.rpartition(".")[0]) not in _lacking:
        models = [each for each in _descendants(PreTrainedModel) if each.__module__.rpartition(".")[0] == folder]
        _lacking[attribute, folder] = bool(models) and not any(getattr(each, attribute, None) for each in models)
    return _lacking[attribute, folder]


def _mask(*, config: object = None, **description: Any) -> Tensor | None:
    from transformers.masking_utils import eager_mask, sdpa_mask

    # Models without SDPA add to their mask, or join biases to it, and mean by None that all is visible.
    if any(_models_lack("_supports_sdpa", each.__module__) for each in type(config).__mro__):
        return eager_mask(config=config, **description)
    # The layers of an encoder may be given a causal mask, but need not read None as one.
    if getattr(config, "use_bidirectional_attention", False) or _models_lack("generate", type(config).__module__):
        description["allow_is_causal_skip"] = False
    lazy = lazy_mask(description)
    # Without padding and window, transformers may leave the mask out. Some models rely on that.
    is_plain = lazy is None or (not lazy.is_padded and lazy.window[0] < 0)
    return sdpa_mask(config=config, **description) if is_plain else lazy


def _only_hides(mask: Tensor) -> bool:
    is_readable = not torch.compiler.is_compiling() and not mask.requires_grad and checks.can_read(mask)
    return is_readable and bool(((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all())


def _check_kept_apart(mask: Tensor | None, starts_q: Tensor, starts_k: Tensor, queries: int, keys: int) -> None:
    """The model derives that mask from `position_ids`. Only FlashAttention's integration reads the offsets."""
    of_query, of_key = (
        torch.bucketize(torch.arange(count, device=starts.device), starts, right=True)
        for starts, count in ((starts_q, queries), (starts_k, keys))
    )
    crosses = of_query[:, None] != of_key
    if mask is not None:
        crosses = crosses.to(mask.device) & (mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask)
    if crosses.any():
        raise ValueError(
            f"cu_seq_lens_q is {starts_q.tolist()}, but the mask lets those sequences see each other; {_NAME!r} takes "
            "it with position_ids that begin anew in each, no attention_mask, and use_cache=False"
        )


def _visible(
    mask: Tensor | None, bias: Tensor | None, batch: int, queries: int, keys: int
) -> tuple[dict[str, Any], Tensor | None]:
    """The arguments of `attention` that hide keys, and the bias with whatever else the mask adds."""
    if mask is None:
        return {}, bias
    if isinstance(mask, LazyMask) and mask.cells is None and mask.shape == (batch, 1, queries, keys):
        return options_of(mask), bias
    mask = mask[..., :keys]
    if not mask.is_floating_point():
        return {"mask": mask}, bias
    return ({"mask": mask == 0}, bias) if _only_hides(mask) else ({}, mask if bias is None else bias + mask)


def _forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        others.pop("indices", None)  # DeepSeek's sparse attention, which has put its selection into the mask
    for name, given in others.items():
        if name not in _NOT_FOR_ATTENTION and given is not None and given is not False:
            shown = "a tensor" if isinstance(given, Tensor) else repr(given)
            raise ValueError(f"{name} is {shown}; the implementation {_NAME!r} takes only None")
    q, k, v = ((x if x.stride(3) == 1 else x.contiguous()).transpose(1, 2) for x in (query, key, value))
    lengths = (q.shape[1], k.shape[1])
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True) and not _models_lack("_supports_sdpa", type(module).__module__)
    if cu_seq_lens_q is not None:
        starts_k = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
        _check_kept_apart(
            None if attention_mask is None else attention_mask[..., : lengths[1]], cu_seq_lens_q, starts_k, *lengths
        )

    visible, bias = _visible(attention_mask, position_bias, len(q), *lengths)
    if attention_mask is None and is_causal:
        visible = {"causal": True, "window": (sliding_window - 1, 0) if sliding_window else None}
        if q.shape[1] > 1:  # a prefill into a static cache, whose later keys are still empty
            k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    terms = None if bias is None else bias[..., : k.shape[1]].expand(len(q), q.shape[2], q.shape[1], k.shape[1])
    out = attention(
        q,
        k,
        v,
        **visible,
        scale=scaling,
        softcap=softcap,
        sink=s_aux,
        dropout=dropout,
        score_mod=None if terms is None else lambda score, b, h, i, j: score + terms[b, h, i, j],
    )
    return out, None
