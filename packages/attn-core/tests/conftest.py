import pytest

from attn_core._dispatch.discovery import registry
from attn_core.plugin import Implementation, Support


@pytest.fixture(autouse=True)
def always_fresh(fresh_state):
    pass


@pytest.fixture
def declare(monkeypatch):
    """Hides the installed plugins' backends, and adds one of `attention` at each call. By default it is right."""
    monkeypatch.setattr(registry(), "implementations", registry().named("reference"))

    def add(name, supports=None, **fields):
        fields = {"op": "attention", "forward": "attn_core._ops.attention.reference:forward", **fields}
        implementation = Implementation(name=name, supports=supports or Support(), **fields)
        registry().implementations.append(implementation)
        return implementation

    return add


@pytest.fixture
def distribution(tmp_path):
    """Writes an installed distribution of one module with an entry point. Returns the folder to put on the path."""
    site = tmp_path / "site"

    def write(name, source):
        info = site / f"{name}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[attn_kernels.plugins]\n{name} = {name}:PLUGIN\n")
        (site / f"{name}.py").write_text("from attn_core.plugin import *\n" + source)
        return site

    return write
