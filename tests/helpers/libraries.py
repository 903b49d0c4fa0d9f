"""Runs programs beside the real libraries that `make test-env` has installed from each package's libraries.txt."""

import importlib.machinery
import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

HELPERS = Path(__file__).parent
INSTALLED = HELPERS.parent.parent / ".venv" / "libraries"


def folder(name):
    assert (INSTALLED / name).is_dir(), f"{name} is missing; `make test-env` installs it"
    return INSTALLED / name


def run(program, *libraries, arguments=(), **environment):
    """The program is text or a file. It fails the test by raising, and its output is returned."""
    paths = [
        *map(folder, libraries),
        HELPERS,
        HELPERS.parents[1] / "tools",
        *filter(None, [environment.pop("PYTHONPATH", None), os.environ.get("PYTHONPATH")]),
    ]
    settings = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [
        sys.executable,
        *([program] if isinstance(program, Path) else ["-c", textwrap.dedent(program)]),
        *arguments,
    ]
    result = subprocess.run(
        command, env=os.environ | settings | environment, capture_output=True, text=True, timeout=600, check=False
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    return result.stdout


class _Stubs:
    def __init__(self, names):
        self._prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name, path=None, target=None):
        is_stub = f"{name}.".startswith(self._prefixes)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_stub else None

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __name__=spec.name, __path__=[])

    def exec_module(self, module):
        pass


def stub(*names):
    """For compiled extensions, and for the parts of an engine that a seam does not touch."""
    sys.meta_path.insert(0, _Stubs(names))


def hollow(*packages):
    """Makes the packages' modules importable without their `__init__`, which would import a whole engine."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
