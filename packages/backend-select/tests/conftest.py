import importlib
import sys
from dataclasses import replace

import fake_libraries
import pytest

from attn_core._dispatch import choice, devices
from attn_core._dispatch.discovery import registry
from attn_core.plugin import stand_ins

_LIBRARIES = ("flash_attn", "flashinfer", "transformer_engine")


@pytest.fixture(autouse=True)
def always_fresh(fresh_state):
    pass


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Installs a distribution: a fake's files, with those given in their place."""
    site, adapters = tmp_path / "site", tuple(f"attn_backend_select._backends.{name}" for name in _LIBRARIES)
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(stand_ins, "_installed", [])
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("ATTN_REPLACE", "")

    def forget():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(_LIBRARIES + adapters)}

    def write(name, version, files=None):
        info = {f"{name.replace('-', '_')}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n"}
        for path, text in (info | fake_libraries.FILES.get(name, {}) | (files or {})).items():
            (site / path).parent.mkdir(parents=True, exist_ok=True)
            (site / path).write_text(text)
        importlib.invalidate_caches()
        sys.path_importer_cache.clear()
        choice.forget_choices()

    real = forget()
    fake_libraries.calls.clear()
    yield write
    forget()
    sys.modules.update(real)


@pytest.fixture
def pretend(monkeypatch):
    """Makes CPU tensors count as on a GPU, where only the fakes, PyTorch's math and the reference can run."""

    def be(gpu, **facts):
        device = replace(devices.describe(gpu), described=False, **facts)
        usable = ("flash-attn", "flashinfer", "sdpa-math", "reference")
        kept = [each for each in registry().implementations if each.name.startswith(usable)]
        monkeypatch.setattr(devices, "query", lambda _: device)
        monkeypatch.setattr(registry(), "implementations", kept)
        choice.forget_choices()

    return be
