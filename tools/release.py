"""Builds every package's sdist, and from that its wheel.

TORCH_CUDA_ARCH_LIST="9.0a" python tools/release.py [--out dist]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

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


def check(artifact: Path) -> None:
    if direct := [each for each in requirements_of(artifact) if "://" in each]:
        raise SystemExit(f"error: {artifact.name} requires {direct[0]!r}; a release takes only names and versions")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    out: Path = parser.parse_args().out
    if not os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip():
        raise SystemExit(
            'error: TORCH_CUDA_ARCH_LIST is not set; a release takes an explicit list, such as "9.0a", or "none"'
        )

    start = time.monotonic()
    with tempfile.TemporaryDirectory() as staging:
        for project in [*sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml")), ROOT]:
            command = [sys.executable, "-m", "build", "--outdir", staging, str(project)]
            if subprocess.run(command, cwd=staging, env={**os.environ, "ATTN_RELEASE": "1"}, check=False).returncode:
                raise SystemExit(f"error: {project.name} failed to build; nothing was written to {out}")
        artifacts = sorted(Path(staging).iterdir())
        for artifact in artifacts:
            check(artifact)
        out.mkdir(parents=True, exist_ok=True)
        for artifact in artifacts:
            print(f"{artifact.stat().st_size / 1024:8.0f} KiB  {shutil.copy(artifact, out)}")
    print(f"Built in {(time.monotonic() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
