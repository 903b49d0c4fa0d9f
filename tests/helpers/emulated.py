"""What tests/emulation/build.py has built, and a Hopper GPU that passes for a B200."""

import contextlib
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from attn_core import _device, _dispatch, _images

FOLDER = Path(__file__).resolve().parents[2] / ".emulated"
TIMINGS = ("immediate", "delayed")


def built(name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the emulator needs a Hopper GPU")
    if not (FOLDER / name).exists():
        pytest.skip(f"{name} is not built; see docs/emulator.md")
    return FOLDER / name


def is_emulated():
    return _device.query(_device.default_device()).name.startswith("emulated")


def _forget_images():
    _dispatch.forget_choices()
    for name, module in list(sys.modules.items()):
        if name.startswith("attn_") and hasattr(getattr(module, "image_of", None), "cache_clear"):
            module.image_of.cache_clear()


@contextlib.contextmanager
def blackwell(name, capability=(10, 0)):
    """Within it, the images in that folder serve."""
    folder, real = built(name), _device.query

    def query(device):
        facts = real(device)
        return replace(facts, capability=capability, name=f"emulated, {name}") if facts.capability else facts

    with mock.patch.object(_device, "query", query), mock.patch.object(_images, "folder_of", return_value=folder):
        _forget_images()
        try:
            yield
        finally:
            _forget_images()
