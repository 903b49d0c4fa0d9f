"""Makes code for sm_100a or sm_103a run on Hopper. See docs/internals/emulator.md.

emulate.py [options] kernel.ptx hopper.ptx     rewrite a PTX file
emulate.py [options] kernel.ptx hopper.cubin   and assemble it
emulate.py [options] nvcc ARGUMENTS            compile with -c, or link, as nvcc does
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "build"))
from attn_build.toolchain import system_nvcc
from emulator.compiler import assemble, run_nvcc
from emulator.forms import Timing
from emulator.rewriter import rewrite


def _run(source: str, rest: list[str], timing: Timing) -> None:
    nvcc = system_nvcc()
    if nvcc is None:
        raise ValueError("the emulator needs nvcc 12.8 or later; put it on the path, or set CUDA_HOME")
    if source == "nvcc":
        run_nvcc(nvcc, rest, timing)
        return
    if len(rest) != 1 or (output := Path(rest[0])).suffix not in (".ptx", ".cubin"):
        raise ValueError(f"the output is {' '.join(rest)!r}; it takes one file that ends in .ptx or .cubin")
    ptx = rewrite(Path(source).read_text(encoding="utf-8"), timing, nvcc)
    if output.suffix == ".ptx":
        output.write_text(ptx, encoding="utf-8")
        return
    with tempfile.TemporaryDirectory() as folder:
        (draft := Path(folder) / "hopper.ptx").write_text(ptx, encoding="utf-8")
        assemble(draft, output, nvcc)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--delayed", action="store_true", help="hold back each result until its commit or wait")
    parser.add_argument("--prompt-loads", action="store_true", help="but not that of tcgen05.ld")
    parser.add_argument("source", help="a PTX file, or nvcc")
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="the output, or nvcc's arguments")
    options = parser.parse_args()
    try:
        _run(options.source, options.rest, Timing(options.delayed, options.prompt_loads))
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.stderr or ''}error: the compiler failed; see the messages above")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
