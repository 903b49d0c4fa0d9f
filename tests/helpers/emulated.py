"""What tests/emulation/build.py has built, and a Hopper GPU that passes for another."""

import contextlib
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from attn_core._dispatch import choice, devices, images, verdicts

FOLDER = Path(__file__).resolve().parents[2] / ".emulated"
TIMINGS = ("immediate", "delayed")
WARP_MMA = {"sm80": (8, 0), "sm86": (8, 6), "sm89": (8, 9), "sm120": (12, 0)}
"""Targets whose source is assembled for Hopper, with their own tiles and instructions."""
_CAPABILITIES = {"sm80": [*WARP_MMA.values(), (12, 1)], "sm90": [(9, 0)], "sm100": [(10, 0), (10, 3)]}


def built(name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the emulator needs a Hopper GPU")
    if not (FOLDER / name).exists():
        pytest.skip(f"{name} is not built; see docs/internals/emulator.md")
    return FOLDER / name


def is_emulated():
    return devices.query(devices.default_device()).name.startswith("emulated")


def _forget_images():
    choice.forget_choices()
    for name, module in list(sys.modules.items()):
        if name.startswith("attn_") and hasattr(getattr(module, "image_of", None), "cache_clear"):
            module.image_of.cache_clear()


@contextlib.contextmanager
def posing(name, capability=(10, 0), *, verified=False):
    """Within it, the images in that folder serve: if `verified`, without a pin."""
    folder, real = built(name), devices.query

    def query(device):
        facts = real(device)
        return replace(facts, capability=capability, name=f"emulated, {name}") if facts.capability else facts

    with (
        mock.patch.object(devices, "query", query),
        mock.patch.object(images, "folder_of", return_value=folder),
        mock.patch.object(verdicts, "outcome", return_value=True) if verified else contextlib.nullcontext(),
    ):
        _forget_images()
        try:
            yield
        finally:
            _forget_images()


@contextlib.contextmanager
def serving(backend, emulated, *, target="sm86", **options):
    """Skips a backend that is made for another GPU. On Hopper, the images `emulated` stand in for Blackwell's.

    For the mma.sync kernels, those of `target` do.
    """
    capability, arch = torch.cuda.get_device_capability(), backend.partition(".")[2]
    stand_in = (
        {"sm100": (emulated,), "sm80": (f"v4-{target}", WARP_MMA[target])}.get(arch) if capability == (9, 0) else None
    )
    if not stand_in and capability not in _CAPABILITIES.get(arch, [capability]):
        pytest.skip("is made for another GPU")
    torch.manual_seed(0)
    with posing(*stand_in, **options) if stand_in else contextlib.nullcontext():
        yield backend
