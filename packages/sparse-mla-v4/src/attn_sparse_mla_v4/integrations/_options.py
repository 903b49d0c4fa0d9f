"""The keywords that transformers passes to an attention layer."""

from collections.abc import Mapping
from typing import Any

# They tell other parts of the model what to do.
_NOT_FOR_ATTENTION = frozenset(
    (
        "cache_position",
        "deterministic",
        "input_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
        "shift_labels",
        "use_cache",
    )
)
PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def check_options(caller: str, module: Any, options: Mapping[str, object]) -> None:
    if module.training and module.attention_dropout:
        raise ValueError(f"attention_dropout is {module.attention_dropout}; in training mode {caller} takes only 0")
    for name, value in {"output_attentions": module.config.output_attentions, **options}.items():
        is_idle = value is None or value is (name == "is_causal")
        if not is_idle and name not in _NOT_FOR_ATTENTION:
            raise ValueError(f"{name} is {value!r}; {caller} does not implement it, and takes only None")
