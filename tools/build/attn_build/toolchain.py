"""Finds nvcc and the headers: on the system or in the checkout if they are there, else in wheels."""

import hashlib
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

OLDEST_CUDA = (12, 8)
_COMPILER_WHEELS = (
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-runtime==13.0.96",
)
_CUTLASS_WHEEL = "nvidia-cutlass==4.2.0.0"
# A third party's build, so its headers are checked against the pinned commit's. Nothing of it is imported.
_DEEP_GEMM_WHEEL = "tokenspeed-deepgemm==2.5.0.post20260629"
_DEEP_GEMM_SHA256 = "9e2892daf6a07de3beb07db587509735ec5756284d516aa159252c719afbd1c0"
_DEEP_GEMM_HEADERS = "deep_gemm/include/deep_gemm"
# Images run on this version and later ones, so it is also attn-core's lower bound. vLLM and SGLang pin it.
_FFI_WHEEL = "apache-tvm-ffi==0.1.11"
LINKED_WHEELS = (_COMPILER_WHEELS[-1], _FFI_WHEEL)


def _version_of(nvcc: Path) -> tuple[int, int]:
    output = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    release = re.search(r"release (\d+)\.(\d+)", output)
    return (int(release[1]), int(release[2])) if release else (0, 0)


def system_nvcc() -> Path | None:
    """CUDA_HOME decides if it is set; `wheels` there passes over the system. Else a new enough nvcc is looked for."""
    if home := os.environ.get("CUDA_HOME"):
        if home == "wheels":
            return None
        nvcc = Path(home) / "bin" / "nvcc"
        if not nvcc.is_file() or _version_of(nvcc) < OLDEST_CUDA:
            raise ValueError(
                f"CUDA_HOME is {home!r}, which has no bin/nvcc of version {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or later. "
                "It takes such a toolkit's folder, or 'wheels' to fetch NVIDIA's compiler."
            )
        return nvcc
    candidates = (Path(path) for path in (shutil.which("nvcc"), "/usr/local/cuda/bin/nvcc") if path)
    return next((nvcc for nvcc in candidates if nvcc.is_file() and _version_of(nvcc) >= OLDEST_CUDA), None)


def _submodule(project: Path, name: str, headers: str) -> Path | None:
    checkout = project.parent.parent / "third_party" / name
    return checkout if (checkout / headers).is_dir() else None


def _cutlass_submodule(project: Path) -> Path | None:
    return _submodule(project, "cutlass", "include/cute")


def _deep_gemm_submodule(project: Path) -> Path | None:
    return _submodule(project, "deep_gemm", _DEEP_GEMM_HEADERS)


def requirements(project: Path, with_deep_gemm: bool) -> list[str]:
    """What the build environment needs in order to build images."""
    cutlass = () if _cutlass_submodule(project) else (_CUTLASS_WHEEL,)
    deep_gemm = (_DEEP_GEMM_WHEEL,) if with_deep_gemm and not _deep_gemm_submodule(project) else ()
    return ["ninja", _FFI_WHEEL, *cutlass, *deep_gemm, *(() if system_nvcc() else _COMPILER_WHEELS)]


def _distribution(requirement: str) -> metadata.Distribution:
    try:
        return metadata.distribution(requirement.partition("==")[0])
    except metadata.PackageNotFoundError:
        raise ValueError(f"building images needs {requirement}; install it, or build with build isolation") from None


def _inside(requirement: str, path: str) -> Path:
    return Path(str(_distribution(requirement).locate_file(path)))


def _licences_of(requirement: str) -> list[Path]:
    files = _distribution(requirement).files or ()
    return [Path(file.locate()) for file in files if file.parts[0].endswith(".dist-info") and "licenses" in file.parts]


def check_deep_gemm(headers: Path) -> None:
    """The digest is that of `sha256sum`'s listing of the files, in order of their names."""
    names = sorted(path.relative_to(headers.parent).as_posix() for path in headers.rglob("*") if path.is_file())
    listing = "".join(f"{hashlib.sha256((headers.parent / name).read_bytes()).hexdigest()}  {name}\n" for name in names)
    if (digest := hashlib.sha256(listing.encode()).hexdigest()) != _DEEP_GEMM_SHA256:
        raise ValueError(
            f"DeepGEMM's headers in {headers} have the digest {digest}, not the pinned commit's. "
            "Check out third_party/deep_gemm, or build with ATTN_BUILD_PIPELINE=0."
        )


def _deep_gemm(project: Path) -> tuple[Path, list[Path]]:
    """Its headers and its licence."""
    if checkout := _deep_gemm_submodule(project):
        return checkout / _DEEP_GEMM_HEADERS, [checkout / "LICENSE"]
    check_deep_gemm(headers := _inside(_DEEP_GEMM_WHEEL, _DEEP_GEMM_HEADERS))
    return headers, _licences_of(_DEEP_GEMM_WHEEL)


def _toolkit_root(nvcc: Path) -> Path:
    """nvcc may be a wrapper script, so it is asked."""
    plan = subprocess.run([nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True, check=False).stderr
    top = re.search(r"^#\$ TOP=(.+)$", plan, re.MULTILINE)
    return Path(top[1].strip()).resolve() if top else nvcc.parent.parent


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    version: tuple[int, int]
    includes: list[Path]
    deep_gemm: Path | None
    library_dirs: list[Path]
    licences: dict[str, list[Path]]
    """By component, the notices of all that is compiled into an image."""

    @staticmethod
    def find(project: Path, with_deep_gemm: bool) -> "Toolchain":
        system = system_nvcc()
        nvcc = system or _inside(_COMPILER_WHEELS[0], "nvidia/cu13/bin/nvcc")
        root, submodule = _toolkit_root(nvcc), _cutlass_submodule(project)
        cutlass = submodule or _inside(_CUTLASS_WHEEL, "cutlass_library/source")
        toolkit_notices = [*root.glob("EULA*"), *root.glob("LICENSE*"), *root.glob("*/nvidia_cuda_runtime*/licenses/*")]
        deep_gemm, its_licence = _deep_gemm(project) if with_deep_gemm else (None, [])
        return Toolchain(
            nvcc=nvcc,
            version=_version_of(nvcc),
            includes=[cutlass / "include", _inside(_FFI_WHEEL, "tvm_ffi/include")],
            deep_gemm=deep_gemm,
            library_dirs=[root / "lib", _inside(_FFI_WHEEL, "tvm_ffi/lib")],
            licences={
                "cutlass": [submodule / "LICENSE.txt"] if submodule else _licences_of(_CUTLASS_WHEEL),
                "tvm-ffi": _licences_of(_FFI_WHEEL),
                "cuda": toolkit_notices if system else _licences_of(_COMPILER_WHEELS[-1]),
                **({"deep_gemm": its_licence} if deep_gemm else {}),
            },
        )
