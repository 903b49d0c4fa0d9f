"""What the tests of all packages share. tests/helpers has more."""

import functools
import os
import sys

import pytest
import torch

from attn_core._cli.main import main
from attn_core._dispatch import choice, errors
from attn_core.plugin import Library

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def fresh_state(monkeypatch, tmp_path):
    for name in ("ATTN_BACKEND", "ATTN_AOT_ONLY", "ATTN_CHECK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ATTN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(errors, "_warned", set())
    choice.forget_choices()
    yield
    choice.forget_choices()


@pytest.fixture
def without_libraries(monkeypatch, fresh_state):
    """Those that are installed would go before a kernel of ours that has never been timed."""
    monkeypatch.setattr(Library, "installed", lambda library, real=Library.installed: library.bundled and real(library))


@pytest.fixture
def quick_interpreter(monkeypatch):
    """Triton's interpreter spends a third of its time patching the language at each call. Once a launch is enough."""
    from triton.runtime import interpreter

    patch, launch = functools.cache(interpreter._patch_lang), interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        patch.cache_clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def attn(monkeypatch, tmp_path, capsys):
    """Runs the command in this process, without a GPU."""

    def run(*arguments, status=0):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["attn", *map(str, arguments)])
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return printed.err if status else printed.out

    return run
