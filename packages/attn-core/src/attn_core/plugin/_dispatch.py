"""The part of dispatch that every plugin uses."""

from typing import Any

import torch

from attn_core._dispatch import devices, images
from attn_core._dispatch.choice import Description, backend_for, choice_key, implements, planned, resolve
from attn_core._dispatch.declarations import API_VERSION, Call, Command, Evidence, Implementation, Op, Plugin, Support
from attn_core._dispatch.devices import Device, default_device
from attn_core._dispatch.libraries import Library

__all__ = [
    "API_VERSION",
    "Call",
    "Command",
    "Description",
    "Device",
    "Evidence",
    "Implementation",
    "Library",
    "Op",
    "Plugin",
    "Support",
    "backend_for",
    "choice_key",
    "default_device",
    "device_facts",
    "implements",
    "load_image",
    "planned",
    "resolve",
]


def device_facts(device: torch.device | str) -> Device:
    """Of a tensor's device; or of a GPU that need not be present, named as in "sm90", "9.0" or "H100"."""
    return devices.describe(device) if isinstance(device, str) else devices.query(device)


def load_image(package: str, device: torch.device) -> Any:
    """The package's ahead-of-time image for a tensor's device. Its exported functions are attributes."""
    return images.load(package, devices.query(device))
