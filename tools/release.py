"""Builds every package's sdist, and from that its wheel.

TORCH_CUDA_ARCH_LIST="9.0a" python tools/release.py [--out dist] [--machine x86_64 aarch64]
"""

import argparse
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import manylinux

ROOT = Path(__file__).resolve().parent.parent


def requirements_of(artifact: Path) -> list[str]:
    if artifact.suffix == ".whl":
        with zipfile.ZipFile(artifact) as wheel:
            text = wheel.read(next(name for name in wheel.namelist() if name.endswith(".dist-info/METADATA")))
    else:
        with tarfile.open(artifact) as sdist:
            member = sdist.extractfile(f"{artifact.name.removesuffix('.tar.gz')}/PKG-INFO")
            text = member.read() if member else b""
    return [line.partition(": ")[2] for line in text.decode().splitlines() if line.startswith("Requires-Dist: ")]


def _altered_images(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        return [
            image["file"]
            for name in archive.namelist()
            if name.endswith("/_images/manifest.json")
            for image in json.loads(archive.read(name))["images"]
            if hashlib.sha256(archive.read(name.replace("manifest.json", image["file"]))).hexdigest() != image["sha256"]
        ]


def check(artifact: Path) -> None:
    if direct := [each for each in requirements_of(artifact) if "://" in each]:
        raise SystemExit(f"error: {artifact.name} requires {direct[0]!r}; a release takes only names and versions")
    if artifact.suffix == ".whl" and (altered := _altered_images(artifact)):
        raise SystemExit(f"error: {altered[0]} in {artifact.name} was changed after its build, so it would not load")


def build(project: Path, machine: str, folder: Path) -> None:
    """Leaves the sdist and the wheel in `folder`."""
    target = None if machine == "local" else manylinux.Platform(machine)
    settings = {**os.environ, "ATTN_RELEASE": "1", **(target.environment() if target else {})}
    command = [sys.executable, "-m", "build", "--outdir", str(folder), str(project)]
    if subprocess.run(command, cwd=folder, env=settings, check=False).returncode:
        raise SystemExit(f"error: {project.name} failed to build; nothing was written")
    if target:
        for wheel in list(folder.glob("*-linux_*.whl")):
            target.certify(wheel)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    parser.add_argument(
        "--machine",
        nargs="+",
        choices=[*manylinux.MACHINES, "local"],
        default=[platform.machine() if sys.platform == "linux" else "local"],
        help="whose manylinux wheels to build; `local` uses this machine's compiler, whose wheels PyPI refuses",
    )
    options = parser.parse_args()
    archs = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if not archs:
        raise SystemExit(
            'error: TORCH_CUDA_ARCH_LIST is not set; a release takes an explicit list, such as "9.0a", or "none"'
        )

    start = time.monotonic()
    with tempfile.TemporaryDirectory() as staging:
        for project in [*sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml")), ROOT]:
            for machine in options.machine if archs != "none" and (project / "csrc").is_dir() else ["local"]:
                folder = Path(tempfile.mkdtemp(dir=staging))
                build(project, machine, folder)
        artifacts = sorted({path.name: path for path in Path(staging).glob("*/*")}.values(), key=lambda path: path.name)
        for artifact in artifacts:
            check(artifact)
        if subprocess.run([sys.executable, "-m", "twine", "check", "--strict", *artifacts], check=False).returncode:
            raise SystemExit("error: twine refused the files above; nothing was written")
        options.out.mkdir(parents=True, exist_ok=True)
        for artifact in artifacts:
            print(f"{artifact.stat().st_size / 1024:8.0f} KiB  {shutil.copy(artifact, options.out)}")
    print(f"Built in {(time.monotonic() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
