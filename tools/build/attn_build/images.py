"""Compiles one shared library per architecture through ninja, and lays out a package's `_images` folder."""

import contextlib
import functools
import hashlib
import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from attn_build.archs import VARIABLE, Arch
from attn_build.toolchain import Toolchain

MANIFEST_FORMAT = 1
_SHARED = Path(__file__).parent.parent
# The level is for host code alone. That only unpacks arguments, and takes twice as long to compile at a higher one.
_FLAGS = ("-std=c++20", "-O1", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden")
_KEEP_OWN_HEADERS = "sed -i '\\|^ */|d'"  # a dependency file has a line for each, and only ours are relative


def cache_dir() -> Path:
    if chosen := os.environ.get("ATTN_CACHE_DIR"):
        return Path(chosen).expanduser().absolute() / "build"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attn-kernels" / "build"


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    import fcntl  # absent on Windows, where only pure wheels are built

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _mirror(source: Path, copy: Path) -> None:
    """Touches only files whose content differs. Their own times mislead ninja: an sdist gives all the same one."""
    wanted = {path.relative_to(source): path.read_bytes() for path in source.rglob("*") if path.is_file()}
    for stale in [path for path in copy.rglob("*") if path.is_file() and path.relative_to(copy) not in wanted]:
        stale.unlink()
    for name, content in wanted.items():
        if not (copy / name).is_file() or (copy / name).read_bytes() != content:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(content)


def _command(words: Iterable[object]) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


@functools.cache
def _digest(nvcc: Path, includes: tuple[Path, ...]) -> str:
    """Of the compiler, its settings and the outside headers. Their paths and times differ in each isolated build."""
    digest = hashlib.sha256(subprocess.check_output([nvcc, "--version"]))
    for name in ("NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"):
        digest.update(os.environ.get(name, "").encode())
    for folder in includes:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _outside(toolchain: Toolchain) -> dict[str, str]:
    """These options reach the commands through the environment, so that ninja sees no change in them."""
    includes = {f"INCLUDE_{i}": f"-I{path}" for i, path in enumerate(toolchain.includes)}
    libraries = {f"LIBRARY_{i}": f"-L{path}" for i, path in enumerate(toolchain.library_dirs)}
    return {"NVCC": str(toolchain.nvcc), **includes, **libraries}


def _made(source: Path, suffix: str) -> str:
    return f"objects/{source.with_suffix(suffix)}"


def _ninja_file(sources: Sequence[Path], arch: Arch, toolchain: Toolchain) -> str:
    nvcc, includes, libraries = (
        " ".join(f'"$$ATTN_{name}"' for name in _outside(toolchain) if name.startswith(kind))
        for kind in ("NVCC", "INCLUDE", "LIBRARY")
    )
    tools = f"-DATTN_TOOLS={_digest(toolchain.nvcc, tuple(toolchain.includes))}"
    compiler = f"{nvcc} {_command([*_FLAGS, tools, *arch.gencode])} -Icsrc -Iinclude -Ithird_party {includes}"
    linker = f"{nvcc} -shared {_command(arch.gencode)} $in {libraries} -ltvm_ffi --cudart=static -Xlinker=-s"
    lines = [
        "rule compile",
        f"  command = {compiler} -MD -MF $out.d $phase $in -o $out && {_KEEP_OWN_HEADERS} $out.d",
        f"  description = sm_{arch.name} $in",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {linker} -o $out",
        f"  description = sm_{arch.name} link",
        *(f"build {_made(source, '.o')}: compile {source}\n  phase = -c" for source in sources),
        *(f"build {_made(source, '.cubin')}: compile {source}\n  phase = -cubin" for source in sources),
        f"build image.so: link {' '.join(_made(source, '.o') for source in sources)}",
    ]
    return "\n".join(lines) + "\n"


def _build(
    project: Path, folders: Sequence[str], arch: Arch, toolchain: Toolchain, work: Path, *, device_only: bool = False
) -> list[Path]:
    """The image, or else a cubin of each source."""
    _mirror(project / "csrc", work / "csrc")
    _mirror(_SHARED / "include", work / "include")
    if toolchain.deep_gemm:  # alone, since its wheel has a CUTLASS of its own beside it
        _mirror(toolchain.deep_gemm, work / "third_party" / "deep_gemm")
    sources = sorted(path.relative_to(work) for folder in folders for path in work.glob(f"{folder}/*.cu"))
    (work / "build.ninja").write_text(_ninja_file(sources, arch, toolchain))
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    settings = {**os.environ, **{f"ATTN_{name}": value for name, value in _outside(toolchain).items()}}
    targets = [_made(source, ".cubin") for source in sources] if device_only else ["image.so"]
    command = [shutil.which("ninja") or "ninja", "-j", jobs, *targets]
    if subprocess.run(command, cwd=work, env=settings, check=False).returncode:
        raise ValueError(
            f"the image for sm_{arch.name} failed to compile; see the messages above. "
            "TORCH_CUDA_ARCH_LIST=none builds without images."
        )
    return [work / target for target in targets]


def write_cubins(
    project: Path, package: str, folders: Sequence[str], arch: Arch, toolchain: Toolchain, destination: Path
) -> None:
    """An image's machine code. Without the host's code, that takes about half of the time."""
    with _locked(work := cache_dir() / package / f"sm_{arch.name}"):
        for cubin in _build(project, folders, arch, toolchain, work, device_only=True):
            shutil.copy(cubin, destination / "-".join(cubin.relative_to(work / "objects" / "csrc").parts))


def write_images(
    project: Path,
    package: str,
    plan: Mapping[Arch, Sequence[str]],
    toolchain: Toolchain,
    switched_off: list[str],
    destination: Path,
) -> None:
    """`plan` gives the source folders of each architecture. `destination` gets images, manifest and licences."""
    for arch in plan:
        if toolchain.version < arch.oldest_cuda:
            found, needed = ("{}.{}".format(*each) for each in (toolchain.version, arch.oldest_cuda))
            raise ValueError(
                f"{VARIABLE} asks for sm_{arch.name}, which needs CUDA {needed} or later, and {toolchain.nvcc} is "
                f"{found}. Set CUDA_HOME to such a toolkit, or to 'wheels' to fetch NVIDIA's compiler."
            )
    destination.mkdir(parents=True, exist_ok=True)
    entries = []
    for arch, folders in plan.items():
        work, image = cache_dir() / package / f"sm_{arch.name}", destination / f"sm_{arch.name}.so"
        with _locked(work):
            (built,) = _build(project, folders, arch, toolchain, work)
            shutil.copy(built, image)
        digest = hashlib.sha256(image.read_bytes()).hexdigest()
        entries.append({"target": image.stem, "ptx": arch.ptx, "file": image.name, "sha256": digest})

    for component, notices in toolchain.licences.items():
        (destination / "licenses" / component).mkdir(parents=True)
        for notice in notices:
            shutil.copyfile(notice, destination / "licenses" / component / notice.name)
    shutil.copyfile(_SHARED / "NOTICE.md", destination / "licenses" / "NOTICE.md")
    cuda = "{}.{}".format(*toolchain.version)
    manifest = {"format": MANIFEST_FORMAT, "cuda": cuda, "images": entries, "switched_off": switched_off}
    (destination / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
