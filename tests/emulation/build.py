"""Builds what the tests under emulation run, into .emulated. It needs no GPU, and the folder can be copied to one."""

import argparse
import itertools
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FOLDER, VSA = ROOT / ".emulated", ROOT / "packages/vsa"
IMAGES = {
    "vsa": (VSA, ["**/common", "*/sm100"]),
    "v4": (ROOT / "packages/sparse-mla-v4", ["*/common", "*/sm100"]),
}
sys.path[:0] = [str(ROOT / "tools"), str(ROOT / "tools/build"), str(VSA / "tests")]
from planted_faults import FAULTS  # noqa: E402

from attn_build import archs, images  # noqa: E402
from attn_build.toolchain import Toolchain  # noqa: E402
from emulator.compiler import write_stand_in  # noqa: E402
from emulator.forms import Timing  # noqa: E402

TIMINGS = {"immediate": Timing(), "delayed": Timing(delayed=True)}
TARGET = "-gencode=arch=compute_100a,code=sm_100a"


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def program(source, name, timing, options, link_options=()):
    with tempfile.TemporaryDirectory() as folder:
        nvcc, compiled = write_stand_in(Path(folder) / "nvcc", timing), Path(folder) / "main.o"
        run(nvcc, "-std=c++20", "-O3", "-w", "-Xcompiler=-fPIC", TARGET, *options, "-c", source, "-o", compiled)
        run(nvcc, TARGET, compiled, *link_options, "-Xlinker=-s", "-o", FOLDER / name)


def misuse(toolchain, _):
    includes = [f"-I{each}" for each in (ROOT / "include", *toolchain.includes)]
    for name, timing in TIMINGS.items():
        program(HERE / "misuse.cu", f"misuse-{name}", timing, includes, [f"-L{toolchain.library_dirs[0]}"])


def assemble(ptx_folder):
    for ptx, (name, timing) in itertools.product(Path(ptx_folder).glob("*.ptx"), TIMINGS.items()):
        cubin = FOLDER / f"{ptx.stem}-{name}.cubin"
        run(sys.executable, ROOT / "tools/emulate.py", *["--delayed"] * timing.delayed, ptx, cubin)


def triton(*_):
    with tempfile.TemporaryDirectory() as folder:
        for dtype, major in itertools.product(("fp16", "bf16"), ("k", "mn")):
            run(sys.executable, HERE / "triton_chain.py", dtype, major, f"{folder}/triton-{dtype}-{major}.ptx")
        run(sys.executable, HERE / "triton_products.py", folder)
        assemble(folder)


def cute(toolchain, _):
    with tempfile.TemporaryDirectory() as folder:
        options = "-std=c++20", "-w", "-DNDEBUG", "--expt-relaxed-constexpr", f"-I{toolchain.includes[0]}"
        for name in ("cute_product", "cute_scaled_product"):
            run(
                toolchain.nvcc,
                *options,
                "-arch=compute_100a",
                "-ptx",
                HERE / f"{name}.cu",
                "-o",
                f"{folder}/{name}.ptx",
            )
        assemble(folder)


def fastvideo(toolchain, source):
    if source is None:
        print("Without --fastvideo, the .ws products are not calibrated.")
        return
    for size, (name, timing) in itertools.product((64, 128), TIMINGS.items()):
        options = [f"-I{source}/csrc/attention", "-DVSA_USE_CLC=false", f"-DVSA_BLK128={int(size == 128)}"]
        # It has no tcgen05.wait::ld. Its one call into the driver is resolved when it is loaded.
        timing, link_options = replace(timing, prompt_loads=True), ["-shared", f"-L{toolchain.library_dirs[0]}"]
        program(HERE / "fastvideo.cu", f"fastvideo-{size}-{name}.so", timing, options, link_options)


def image(toolchain, kind, name, timing, fault=None):
    """Builds of one timing share a cache, so a fault costs only the files that it touches."""
    (package, folders), cache = IMAGES[kind], f"emulated-{kind}-{'delayed' if timing.delayed else 'immediate'}"
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        toolchain = replace(toolchain, nvcc=write_stand_in(project / "nvcc", timing))
        shutil.copytree(package / "csrc", project / "csrc")
        shutil.copytree(package / "_build", project / "_build")
        if fault:
            path, right, wrong = fault
            (project / path).write_text((project / path).read_text().replace(right, wrong))
        destination = FOLDER / f"{kind}-{name}"
        shutil.rmtree(destination, ignore_errors=True)
        plan = {archs.Arch(10, 0, "a"): [f"csrc/{each}" for each in folders]}
        with mock.patch.object(images, "_SHARED", project / "_build"):
            images.write_images(project, cache, plan, toolchain, [], destination)


def vsa(toolchain, _):
    for name, timing in TIMINGS.items():
        image(toolchain, "vsa", name, timing)


def v4(toolchain, _):
    for name, timing in TIMINGS.items():
        image(toolchain, "v4", name, timing)


@dataclass(frozen=True)
class OnHopper(archs.Arch):
    """An older target's PTX, assembled for Hopper. Of 12.0's instructions, our source uses only those that 9.0 has."""

    @property
    def gencode(self):
        return [f"-gencode=arch=compute_{min(int(self.name), 90)},code=sm_90"]


def warp_mma(toolchain, _):
    package = IMAGES["v4"][0]
    folders = [
        "csrc/*/sm80",
        *(f"csrc/{each}/common" for each in ("sparse_mla", "cache", "compress", "indices", "quantize", "topk")),
    ]
    for arch in (OnHopper(8, 0), OnHopper(8, 6), OnHopper(8, 9), OnHopper(12, 0)):
        shutil.rmtree(destination := FOLDER / f"v4-sm{arch.name}", ignore_errors=True)
        with mock.patch.object(images, "_SHARED", package / "_build"):
            images.write_images(package, "v4-on-hopper", {arch: folders}, toolchain, [], destination)


def faults(toolchain, _):
    for name, fault in FAULTS.items():
        image(toolchain, "vsa", name, TIMINGS["delayed"], fault)


PARTS = {each.__name__: each for each in (misuse, triton, cute, fastvideo, vsa, v4, warp_mma, faults)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", action="append", choices=list(PARTS), help="repeatable")
parser.add_argument("--fastvideo", type=Path, metavar="FOLDER", help="the unpacked sdist of fastvideo-kernel 0.3.5")
arguments = parser.parse_args()
FOLDER.mkdir(exist_ok=True)
try:
    for part in arguments.only or PARTS:
        PARTS[part](Toolchain.find(VSA, with_deep_gemm=part == "v4"), arguments.fastvideo)
except (ValueError, subprocess.CalledProcessError) as error:
    sys.exit(f"error: {error}")
