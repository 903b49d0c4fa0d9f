"""nvcc, with the rewriter between its PTX and its assembler."""

import hashlib
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from emulator.forms import Timing
from emulator.rewriter import rewrite


def _for_hopper(options: str) -> str:
    return re.sub(r"(?<![\w.])(sm_|compute_|sm=)10[03][af]?\b(?![./])", r"\g<1>90a", options)


def assemble(ptx: Path, cubin: Path, nvcc: Path) -> None:
    subprocess.run([nvcc, "-cubin", "-arch=sm_90a", ptx, "-o", cubin], check=True)


def run_nvcc(nvcc: Path, arguments: Sequence[str], timing: Timing) -> None:
    """Compiles one file (-c) for one Blackwell target, or links such objects."""
    if "--version" in arguments:  # by which a build knows its compiler
        sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".cu", ".cuh"))
        print("emulator", hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest(), timing, flush=True)
    if "-c" not in arguments:
        subprocess.run([nvcc, *map(_for_hopper, arguments)], check=True)
        return
    if "-MD" in arguments:  # nvcc does this step within itself, so it cannot be replayed
        output = arguments.index("-o")
        others = [each for each in (*arguments[:output], *arguments[output + 2 :]) if each not in ("-c", "-MD")]
        subprocess.run([nvcc, "-M", "-MT", arguments[output + 1], *others], check=True)

    with tempfile.TemporaryDirectory() as folder:
        command = [str(nvcc), "--dryrun", "--keep", "--keep-dir", folder, *arguments]
        plan = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=True).stderr
        settings = ""
        for step in re.findall(r"^#\$ (?!--|rm )(.*)$", plan, re.MULTILINE):
            if setting := re.fullmatch(r"(\w+)=(.*)", step):
                settings += f"export {setting[1]}={shlex.quote(setting[2].strip())}\n"
                continue
            if step.startswith("ptxas"):
                ptx = next(Path(word) for word in shlex.split(step) if word.endswith(".ptx"))
                ptx.write_text(rewrite(ptx.read_text(), timing, nvcc))
            script = settings + (_for_hopper(step) if step.startswith(("ptxas", "fatbinary")) else step)
            subprocess.run(["sh", "-c", script], check=True)


def write_stand_in(path: Path, timing: Timing) -> Path:
    """A program that a build can take for nvcc."""
    flags = ["--delayed"] * timing.delayed + ["--prompt-loads"] * timing.prompt_loads
    command = shlex.join([sys.executable, str(Path(__file__).parent.parent / "emulate.py"), *flags, "nvcc"])
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)
    return path
