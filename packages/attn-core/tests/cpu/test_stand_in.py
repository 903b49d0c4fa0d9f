"""The switch, and what a stand-in does with a library that is broken."""

import importlib
import sys

import libraries
import pytest

from attn_core import BackendWarning
from attn_core.plugin import stand_ins
from attn_core.plugin.stand_ins import Module, StandIn


@pytest.fixture
def stand_in(monkeypatch, tmp_path, fresh_state):
    (tmp_path / "our_sums.py").write_text("__all__ = ['add']\ndef add(): return 'ours'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ATTN_REPLACE", "")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(stand_ins, "_installed", [])
    yield StandIn(name="sums", distribution=("sums", "1.2"), modules=[Module("sums", "our_sums", lacks=["mul"])])
    for name in ("sums", "our_sums"):
        sys.modules.pop(name, None)


def test_without_the_library_it_looks_like_a_package(stand_in):
    stand_in.install()
    import sums

    assert (sums.add(), sums.__version__, importlib.metadata.version("sums")) == ("ours", "1.2", "1.2")
    assert importlib.util.find_spec("sums").submodule_search_locations is not None
    with pytest.raises(ValueError, match=r"does not implement sums\.mul"):
        sums.mul()
    with pytest.raises(ImportError, match="no add of its own"):
        stand_ins.original("sums", "add")


def test_a_library_that_fails_to_import_is_named(stand_in, tmp_path):
    (tmp_path / "sums.py").write_text("raise OSError('no driver')")
    stand_in.install()
    with pytest.warns(BackendWarning, match=r"sums fails to import \(OSError: no driver\)"):
        import sums
    assert sums.add() == "ours"


@pytest.mark.parametrize("typed", ["flash_attn,deep_gemm", " Flash-Attn, deep_gemm, ", '"flash_attn;deep_gemm"'])
def test_the_switch_as_users_type_it(monkeypatch, typed):
    monkeypatch.setenv("ATTN_REPLACE", typed)
    assert stand_ins.switched_on() == ["flash_attn", "deep_gemm"]


def test_without_the_switch_python_starts_without_us():
    assert libraries.run("import sys; print('attn_core' in sys.modules)", ATTN_REPLACE="").strip() == "False"


def test_an_unknown_name_is_reported_and_torch_is_not_imported(monkeypatch):
    assert libraries.run("import sys; print('torch' in sys.modules)", ATTN_REPLACE="nothing").strip() == "False"
    monkeypatch.setenv("ATTN_REPLACE", "nothing")
    assert "ATTN_REPLACE has 'nothing'" in stand_ins.switch_problems()[0]
