"""Compiles a package's kernels in a subprocess, and reads what came out."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def with_helpers(**settings):
    """The environment of a program that imports from this folder."""
    path = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": path, **settings}


def compile_triton(script, calls):
    """What the script prints for each architecture's calls. It may import `triton_compiler`."""
    command = [sys.executable, script, json.dumps(calls)]
    return json.loads(subprocess.check_output(command, env=with_helpers(TRITON_INTERPRET="0")))


def has_a_twin(arch):
    """Such a target differs little from the one before it, so one call is compiled for it and not all."""
    return arch in ("sm86", "sm89", "sm103", "sm121")


def shared_memory_limit(arch):
    return (227 if 90 <= int(arch.removeprefix("sm")) < 120 else 99) * 1024


def _disassembled(image):
    import triton

    cuobjdump = Path(triton.knobs.nvidia.cuobjdump.path)
    usage, code = (
        subprocess.check_output([cuobjdump, option, image], env={"PATH": str(cuobjdump.parent)}, text=True)
        for option in ("-res-usage", "-sass")
    )
    return usage, code.split("Function : ")[1:]


def built_image(project, folder, arch, **settings):
    """The resource usage of the image in the project's wheel, and each function's machine code."""
    command = [sys.executable, "-m", "build", "--wheel", "--outdir", folder, project]
    subprocess.run(command, env={**_ENVIRONMENT, "TORCH_CUDA_ARCH_LIST": arch, **settings}, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        (image,) = [Path(wheel.extract(name, folder)) for name in wheel.namelist() if name.endswith(".so")]
    usage, functions = _disassembled(image)
    assert {f"{each}.so" for each in re.findall(r"arch = (\w+)", usage)} == {image.name}
    return usage, functions


def device_code(project, folder, arch, *only):
    """The same without the host's code, which is far quicker."""
    tool = Path(__file__).parents[2] / "tools" / "cubins.py"
    command = [sys.executable, tool, project, arch, folder, *(("--only", *only) if only else ())]
    subprocess.run(command, env=_ENVIRONMENT, check=True)
    usages, functions = zip(*map(_disassembled, sorted(folder.glob("*.cubin"))), strict=True)
    return "".join(usages), [code for of_file in functions for code in of_file]
