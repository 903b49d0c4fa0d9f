"""The keywords that transformers passes to an attention layer."""

from collections.abc import Mapping
from typing import Any

import torch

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


def check_options(caller: str, module: Any, options: Mapping[str, object]) -> None:
    if module.training and (torch.is_grad_enabled() or module.attention_dropout):
        raise ValueError(f"the model is in training mode, but {caller} has no gradients or dropout; call model.eval()")
    for name, value in {"output_attentions": module.config.output_attentions, **options}.items():
        is_idle = value is None or value is (name == "is_causal")
        if not is_idle and name not in _NOT_FOR_ATTENTION:
            raise ValueError(f"{name} is {value!r}; {caller} does not implement it, and takes only None")
