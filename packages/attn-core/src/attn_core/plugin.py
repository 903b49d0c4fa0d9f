"""What a plugin needs. See docs/plugins.md."""

from typing import Any

import torch

from attn_core import _device, _images
from attn_core._bench.race import Race, Suite
from attn_core._custom_ops import backward_op, forward_op
from attn_core._declarations import API_VERSION, Command, Evidence, Implementation, Plugin, Support
from attn_core._dispatch import resolve
from attn_core._ops.contract import Op

__all__ = [
    "API_VERSION",
    "Command",
    "Evidence",
    "Implementation",
    "Op",
    "Plugin",
    "Race",
    "Suite",
    "Support",
    "backward_op",
    "forward_op",
    "load_image",
    "resolve",
]


def load_image(package: str, device: torch.device) -> Any:
    """The package's ahead-of-time image for a tensor's device. Its exported functions are attributes."""
    return _images.load(package, _device.query(device))
