"""Compiles a package's kernels for one architecture, without their host code. It needs `make test-env`.

python tools/cubins.py packages/vsa 9.0a OUT [--only csrc/block_sparse/sm90]
"""

import argparse
import os
import sys
from pathlib import Path

from hatchling.metadata.core import load_toml

ROOT = Path(__file__).resolve().parent.parent
TOOLCHAIN = ROOT / ".venv" / "toolchain"
sys.path[:0] = [str(ROOT / "tools" / "build"), str(TOOLCHAIN)]
from attn_build import archs, images, toolchain  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("project", type=Path)
    parser.add_argument("arch")
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", metavar="FOLDER", help="in place of all that the image has")
    options = parser.parse_args()
    project = options.project.resolve()
    hook = load_toml(str(project / "pyproject.toml"))["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["custom"]
    os.environ["PATH"] = f"{TOOLCHAIN / 'bin'}{os.pathsep}{os.environ['PATH']}"
    options.out.mkdir(parents=True, exist_ok=True)
    try:
        (arch,) = archs.parse(options.arch)
        folders = options.only or [folder for folder, targets in hook["sources"].items() if arch.name in targets]
        tools = toolchain.Toolchain.find(project, any(folder in hook.get("deep_gemm", ()) for folder in folders))
        images.write_cubins(project, hook["package"], folders, arch, tools, options.out)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
