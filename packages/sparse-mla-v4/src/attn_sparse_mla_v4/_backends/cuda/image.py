from typing import Any

import torch

from attn_core.plugin import load_image


def call_image(function: str, *arguments: Any) -> Any:
    """The first argument gives the device."""
    as_bytes = (x.view(torch.uint8) if getattr(x, "dtype", None) == torch.float8_e4m3fn else x for x in arguments)
    return getattr(load_image("attn_sparse_mla_v4", arguments[0].device), function)(*as_bytes)
