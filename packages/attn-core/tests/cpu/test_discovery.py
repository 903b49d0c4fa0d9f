import subprocess
import sys
from importlib.metadata import distributions

import pytest

from attn_core import BackendWarning, UnsupportedError
from attn_core._dispatch.discovery import discover

BACKEND = "Implementation(name={name!r}, op={op!r}, forward='never.imported:f', supports=Support())"


def plugin(name, version=2, op="attention", more=""):
    return f"PLUGIN = Plugin(api_version={version}, implementations=[{BACKEND.format(name=name, op=op)}], {more})"


@pytest.fixture
def found(distribution, monkeypatch):
    def install(**sources):
        for name, source in sources.items():
            site = distribution(name, source)
            monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.syspath_prepend(site)
        entries = [entry for each in distributions(path=[str(site)]) for entry in each.entry_points]
        return discover(sorted(entries, key=lambda entry: entry.name, reverse=True))

    return install


def test_plugins_load_in_name_order_without_their_kernels(found):
    registry = found(plug_b=plugin("b"), plug_a=plugin("a"))
    assert [(each.name, each.distribution) for each in registry.installed] == [
        ("plug_a", "plug_a 1.0"),
        ("plug_b", "plug_b 1.0"),
    ]
    assert [each.name for each in registry.ranked("attention")] == ["a", "b", "reference"]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("import no_such_module", "fails to import: ModuleNotFoundError"),
        ("raise SystemExit(3)", "fails to import: SystemExit"),
        ("PLUGIN = 7", "points at an object of type int"),
        (plugin("bad", version=1), "targets core API version 1; this attn-core has 2"),
        (plugin("bad", op="atention"), "bad has the op 'atention'; it takes attention, "),
        (plugin("bad").replace("Support()", "Support(dims={'headdim': (64,)})"), "the dim 'headdim'; .* head_dim"),
        (plugin("bad").replace("Support()", "Support(features=['casual'])"), "the feature 'casual'; .* causal"),
        ("Support(archs=['sm_90'])", "Support's archs has 'sm_90'"),
        (plugin("reference"), "declares reference for attention, which exists already"),
        (plugin("bad", more="demos=['demo']"), "lists 'demo' where it takes Command objects"),
        ("Support(archs='sm90')", "Support's archs is 'sm90'; it takes a collection"),
        (plugin("bad").replace("never.imported:f", "f"), "forward of bad is 'f'"),
    ],
)
def test_a_broken_plugin_is_reported_and_the_rest_work(found, source, problem):
    with pytest.warns(BackendWarning, match=f"plug_bad .*{problem}"):
        registry = found(plug_bad=source, plug_good=plugin("good"))
    assert [each.name for each in registry.ranked("attention")] == ["good", "reference"]
    with pytest.raises(UnsupportedError, match="plugin plug_bad"):
        registry.named("bad")


def test_a_plugin_can_implement_an_op_of_a_later_plugin(found):
    op = "ops=[Op(name='pooling', dims={}, features=(), reference='math:sqrt')]"
    registry = found(plug_a=plugin("fast", op="pooling"), plug_b=plugin("other", more=op))
    assert [each.name for each in registry.ranked("pooling")] == ["fast", "reference"]


def test_discovery_imports_declarations_only():
    program = "import sys; from attn_core._dispatch.discovery import registry; registry(); print(*sys.modules)"
    ours = [name for name in subprocess.getoutput(f'{sys.executable} -c "{program}"').split() if "attn_" in name]
    assert "attn_core._dispatch.core_ops" in ours
    assert [name for name in ours if {"_ops", "_backends", "_bench", "_layer"} & set(name.split("."))] == []
