"""Builds images against an old glibc, for this machine or another, and has auditwheel confirm it."""

import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

sys.path.insert(0, str(Path(__file__).parent / "build"))
from attn_build import images, toolchain

GLIBC = "2.28"  # that of PyTorch's own wheels
MACHINES = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
"""With conda-forge's name for each."""
# No C++ object crosses an image's boundary, so it can keep a C++ library to itself.
_PRIVATE_LIBSTDCXX = ("-Xcompiler=-static-libstdc++", "-Xlinker=--exclude-libs=ALL")
_OF_TVM_FFI = "libtvm_ffi.so"  # attn-core loads it before any image


def _run(*command: object) -> None:
    words = [str(word) for word in command]
    if subprocess.run(words, check=False).returncode:
        raise SystemExit(f"error: this failed: {shlex.join(words)}")


def _retagged(wheel: Path, tag: str) -> Path:
    _run(sys.executable, "-m", "wheel", "tags", "--remove", f"--platform-tag={tag}", wheel)
    return wheel.with_name(f"{wheel.name.rpartition('-')[0]}-{tag}.whl")


@dataclass(frozen=True)
class Platform:
    machine: str

    @property
    def tag(self) -> str:
        return f"manylinux_{GLIBC.replace('.', '_')}_{self.machine}"

    @property
    def folder(self) -> Path:
        """It has the compiler and a build cache of its own."""
        return images.cache_dir() / self.tag

    @property
    def sysroot(self) -> Path:
        return self.folder / "compiler" / f"{self.machine}-conda-linux-gnu" / "sysroot"

    def _compiler(self) -> Path:
        prefix, name = self.folder / "compiler", MACHINES[self.machine]
        compiler = prefix / "bin" / f"{self.machine}-conda-linux-gnu-g++"
        if not compiler.exists():
            if not shutil.which("micromamba"):
                raise SystemExit("error: micromamba is not on the path; install it, or pass --machine local")
            packages = f"gxx_impl_{name}=14", f"sysroot_{name}={GLIBC}"
            _run("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--channel", "conda-forge", *packages)
        for specs in prefix.glob("lib/gcc/*/*/specs"):  # with them, an image would look for libraries in this folder
            specs.unlink()
        return compiler

    def _foreign_libraries(self) -> list[str]:
        """The build environment has only this machine's."""
        if self.machine == platform.machine():
            return []
        target = self.folder / "libraries"
        tags = f"--platform={self.tag}", f"--platform=manylinux2014_{self.machine}"
        options = "--quiet", "--upgrade", "--no-deps", "--only-binary=:all:", "--target", target
        _run(sys.executable, "-m", "pip", "install", *options, *tags, *toolchain.LINKED_WHEELS)
        return [f'-L"{target / "nvidia/cu13/lib"}"', f'-L"{target / "tvm_ffi/lib"}"']

    def environment(self) -> dict[str, str]:
        """For the build of a wheel. What is missing is fetched first."""
        return {
            "ATTN_CACHE_DIR": str(self.folder),
            "CUDA_HOME": "wheels",
            "NVCC_CCBIN": str(self._compiler()),
            "NVCC_PREPEND_FLAGS": " ".join([*_PRIVATE_LIBSTDCXX, *self._foreign_libraries()]),
        }

    def certify(self, wheel: Path) -> None:
        """Gives a wheel this platform's tag, unless auditwheel finds that an image needs more than that allows."""
        with zipfile.ZipFile(wheel) as archive:
            if any(bytes(self.folder / "compiler" / "lib") + b"\0" in archive.read(x) for x in archive.namelist()):
                raise SystemExit(f"error: {wheel.name} looks for libraries in {self.folder}; delete that folder")
        wheel = _retagged(wheel, f"linux_{self.machine}")
        with tempfile.TemporaryDirectory() as folder:
            # Patching an image would break its checksum. The tags of another machine cannot be asked for by name.
            options = "--plat", "auto", "--exclude", _OF_TVM_FFI, "--patcher", "none", "--wheel-dir", folder
            _run(sys.executable, "-m", "auditwheel", "repair", *options, wheel)
            (audited,) = Path(folder).iterdir()
        needed = min(Version(".".join(each)) for each in re.findall(r"manylinux_(\d+)_(\d+)", audited.name))
        if needed > Version(GLIBC):
            raise SystemExit(f"error: {wheel.name} needs glibc {needed}; {self.tag} allows {GLIBC}")
        _retagged(wheel, self.tag)
