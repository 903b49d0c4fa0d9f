"""Brings `.venv` to the state that a make target needs, doing nothing if it is there already.

    python tools/devenv.py [--test] [PACKAGE]

With PACKAGE, only it and core are installed. Otherwise all packages are, each in editable mode.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
sys.path.insert(0, str(ROOT / "tools" / "build"))
from attn_build import archs, toolchain  # noqa: E402

_PROGRAMS = ("actionlint", "clang-format=22.1")
# No compiled part of those libraries is loaded, so the wheels for any Python will do.
_ONLY_FILES = (
    "--no-deps",
    "--no-compile",
    "--no-build-isolation",
    "--upgrade",
    "--python-version=3.12",
    "--ignore-requires-python",
)


def _run(*command: object) -> None:
    if subprocess.run([str(word) for word in command], cwd=ROOT, check=False).returncode:
        raise SystemExit(f"error: this failed: {' '.join(map(str, command))}")


def _pip(*arguments: object) -> None:
    _run(VENV / "bin" / "python", "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments)


def _install_if_changed(what: str, arguments: list[str], inputs: Iterable[Path], setting: str = "") -> None:
    digest = hashlib.sha256(repr([str(ROOT), arguments, setting]).encode())
    for path in sorted(path for path in inputs if path.is_file() and "__pycache__" not in path.parts):
        digest.update(path.read_bytes())
    stamp = VENV / f"{what}.stamp"
    if not stamp.exists() or stamp.read_text() != digest.hexdigest():
        print(f"Installing {what} into .venv", flush=True)
        stamp.unlink(missing_ok=True)
        _pip("install", *arguments)
        stamp.write_text(digest.hexdigest())


def _install_libraries(folder: Path) -> None:
    """Those that a package's tests meet. Each has a folder of its own, so a test also sees what happens without it."""
    listing = folder / "tests" / "libraries.txt"
    # FlashAttention's setup then packs only its Python files.
    os.environ.update(FLASH_ATTENTION_SKIP_CUDA_BUILD="TRUE", FLASH_ATTENTION_FORCE_BUILD="TRUE")
    for requirement in listing.read_text().split() if listing.exists() else ():
        name = requirement.partition("==")[0]
        _install_if_changed(name, [*_ONLY_FILES, "--target", str(VENV / "libraries" / name), requirement], [])


def _install_programs() -> None:
    """Their makers publish no wheels. Without micromamba, the checks that need them say so and are skipped."""
    prefix = VENV / "conda"
    if shutil.which("micromamba") and not all((prefix / "bin" / each.partition("=")[0]).exists() for each in _PROGRAMS):
        _run("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--channel", "conda-forge", *_PROGRAMS)


def main() -> None:
    folders = {path.parent.name: path.parent for path in sorted(ROOT.glob("packages/*/pyproject.toml"))}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--test", action="store_true", help="also install the test tools")
    parser.add_argument("package", nargs="?", choices=list(folders))
    options = parser.parse_args()
    try:
        listed = archs.parse(os.environ.get(archs.VARIABLE))
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None

    if not (VENV / "bin" / "pip").exists():
        _run(sys.executable, "-m", "venv", VENV)
    constraints = [] if archs.visible_capabilities() else ["--constraint", "constraints.txt"]
    wanted = [name for name in folders if options.package is None or name in (options.package, "attn-core")]
    for name in folders:
        if name not in wanted and (VENV / f"{name}.stamp").exists():
            _pip("uninstall", "--yes", f"attn-{name}")
            (VENV / f"{name}.stamp").unlink()
    for name in wanted:  # core sorts first
        folder = folders[name]
        inputs = [
            ROOT / "constraints.txt",
            folder / "pyproject.toml",
            *folder.glob("csrc/**/*"),
            *(path for name in ("", "include") for path in (folder / "_build" / name).rglob("*")),
        ]
        _install_if_changed(
            name,
            [*constraints, "--editable", str(folder)],
            inputs,
            repr((listed, os.environ.get("ATTN_BUILD_PIPELINE"))),
        )
    if options.test:
        inputs = [ROOT / "constraints.txt", *ROOT.glob("requirements-*.txt")]
        _install_if_changed("test-tools", [*constraints, "--requirement", "requirements-test.txt"], inputs)
        for name in wanted:
            _install_libraries(folders[name])
        if sys.platform == "linux":  # for tools/cubins.py
            compilers = toolchain.requirements(folders["sparse-mla-v4"], with_deep_gemm=True)
            _install_if_changed("toolchain", [*_ONLY_FILES, "--target", str(VENV / "toolchain"), *compilers], [])
        _install_programs()


if __name__ == "__main__":
    main()
