"""The contracts of the built packages, installed outside the checkout."""

import hashlib
import json
import platform
import re
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import manylinux
import release
from attn_build import toolchain

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="images are built on Linux")
PURE = ("attn_backend_select", "attn_core", "attn_kernels")
PLUGINS = ("attn_sm120_fwd", "attn_sparse_mla_v4", "attn_vsa")


@pytest.fixture(scope="module")
def dist(checkout, run, tmp_path_factory):
    """A release built without the submodules. Each package's own tests share its objects through the build cache."""
    out = tmp_path_factory.mktemp("dist")
    archs = "10.0a" if sys.platform == "linux" else "none"
    run(sys.executable, "tools/release.py", "--out", out, "--machine=local", cwd=checkout, TORCH_CUDA_ARCH_LIST=archs)
    return out


def names_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return archive.namelist()


def test_a_release_has_an_sdist_and_a_wheel_of_each_package(dist):
    found = sorted((path.name.partition("-")[0], path.suffix) for path in dist.iterdir())
    assert found == [(name, suffix) for name in (*PURE, *PLUGINS) for suffix in (".gz", ".whl")]
    assert sorted(release.requirements_of(next(dist.glob("attn_kernels*.whl")))) == [
        "attn-backend-select~=0.2.0; extra == 'all'",
        "attn-backend-select~=0.2.0; extra == 'backend-select'",
        "attn-core~=0.2.0",
        "attn-sm120-fwd~=0.2.0; extra == 'all'",
        "attn-sm120-fwd~=0.2.0; extra == 'sm120-fwd'",
        "attn-sparse-mla-v4~=0.2.0; extra == 'all'",
        "attn-sparse-mla-v4~=0.2.0; extra == 'sparse-mla-v4'",
        "attn-vsa~=0.2.0; extra == 'all'",
        "attn-vsa~=0.2.0; extra == 'vsa'",
    ]
    for package in PLUGINS:
        with tarfile.open(next(dist.glob(f"{package}*.tar.gz"))) as sdist:
            assert not [name for name in sdist.getnames() if "_images/" in name]


@linux_only
@pytest.mark.parametrize("package", ["attn_sparse_mla_v4", "attn_vsa"])
def test_a_wheel_holds_the_listed_image_and_its_notices(dist, package):
    (path,) = dist.glob(f"{package}-*-py3-none-linux_*.whl")
    with zipfile.ZipFile(path) as wheel:
        assert [name for name in wheel.namelist() if name.endswith(".so")] == [f"{package}/_images/sm_100a.so"]
        image = wheel.read(f"{package}/_images/sm_100a.so")
        (entry,) = json.loads(wheel.read(f"{package}/_images/manifest.json"))["images"]
        assert (entry["target"], entry["sha256"]) == ("sm_100a", hashlib.sha256(image).hexdigest())
        if package == "attn_sparse_mla_v4":
            assert b"DeepSeek" in wheel.read(f"{package}/_images/licenses/deep_gemm/LICENSE")
        assert b"BSD-3-Clause" in wheel.read(f"{package}/_images/licenses/cutlass/LICENSE.txt")
        assert b"Apache License" in wheel.read(f"{package}/_images/licenses/tvm-ffi/LICENSE")
        assert any(b"NVIDIA" in wheel.read(name) for name in wheel.namelist() if "/licenses/cuda/" in name)
    assert not re.search(rb"lib(torch|c10|python|cudart\.so|nvrtc)", image)


@linux_only
def test_only_an_image_for_the_old_glibc_gets_its_tag(dist, tmp_path):
    wheel = Path(shutil.copy(next(dist.glob("attn_vsa*.whl")), tmp_path))
    if tuple(map(int, platform.libc_ver()[1].split("."))) < (2, 34):
        pytest.skip("this machine's own compiler may build for the old glibc")
    with pytest.raises(SystemExit, match=r"needs glibc 2\.3\d; manylinux_2_28_\w+ allows 2\.28"):
        manylinux.Platform(platform.machine()).certify(wheel)


@linux_only
def test_a_release_refuses_an_image_that_was_altered(dist, tmp_path):
    (whole,) = dist.glob("attn_vsa*.whl")
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(tmp_path / whole.name, "w") as altered:
        for name in source.namelist():
            altered.writestr(name, source.read(name) + b"\0" * name.endswith(".so"))
    with pytest.raises(SystemExit, match=r"sm_100a\.so in attn_vsa.* was changed after its build"):
        release.check(tmp_path / whole.name)


def test_no_wheel_holds_headers_or_requires_a_compiler(dist):
    for wheel in dist.glob("*.whl"):
        assert not [name for name in names_in(wheel) if Path(name).suffix in (".h", ".hpp", ".cuh", ".cu", ".inl")]
        required = [Requirement(each).name for each in release.requirements_of(wheel)]
        assert not [name for name in required if re.search("nvidia|cuda|ninja|triton|cutlass|deepgemm", name)]


@pytest.mark.parametrize("archs", ["none", "8.6"])
def test_a_list_without_a_tuned_target_gives_a_pure_wheel(checkout, run, tmp_path, archs):
    stale = checkout / "packages/vsa/src/attn_vsa/_images/sm_90a.so"
    stale.parent.mkdir(exist_ok=True)
    stale.write_bytes(b"left by an editable install")
    log = run(
        sys.executable, "-m", "build", "-w", "-o", tmp_path, "packages/vsa", cwd=checkout, TORCH_CUDA_ARCH_LIST=archs
    )
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert not [name for name in names_in(wheel) if "_images" in name]
    assert "nvidia" not in log


CHOOSING_PROGRAM = """
import torch
from attn_core._dispatch import images, resolution
from attn_core._dispatch.declarations import Call
from attn_core._dispatch.devices import Device
gpu = Device("cuda", (10, 0))
for op, dims, pin in (("sparse_mla", (("d_qk", 512),), "mla.sm100"), ("fp8_linear", (), "v4.sm100")):
    print(resolution.explain_call(Call(op, gpu, torch.bfloat16, dims), pin))
print("has linear:", hasattr(images.load("attn_sparse_mla_v4", gpu), "linear"))
"""


@linux_only
def test_the_pipeline_can_be_left_out(checkout, dist, run, venv, tmp_path):
    command = sys.executable, "-m", "build", "-w", "-o", tmp_path, "packages/sparse-mla-v4"
    log = run(*command, cwd=checkout, TORCH_CUDA_ARCH_LIST="10.0", ATTN_BUILD_PIPELINE="0")
    assert "deepgemm" not in log
    images = [Path(name).name for name in names_in(next(tmp_path.glob("*.whl"))) if name.endswith(".so")]
    assert sorted(images) == ["sm_100a.so"]
    venv.install("--no-index", "--find-links", dist, "attn-sparse-mla-v4")
    whole = venv.run("python", "-c", CHOOSING_PROGRAM)
    venv.install("--no-index", "--no-deps", "--force-reinstall", *tmp_path.glob("*.whl"))
    attention_only = venv.run("python", "-c", CHOOSING_PROGRAM)
    assert all(text in whole for text in ("sparse_mla: mla.sm100", "fp8_linear: v4.sm100", "has linear: True"))
    for text in (
        "sparse_mla: mla.sm100",
        "v4.sm100 does not accept",
        "built with ATTN_BUILD_PIPELINE=0",
        "linear: False",
    ):
        assert text in attention_only
    assert "ATTN_BUILD_PIPELINE is 'no'; it takes 1 or 0" in run(
        *command, "--no-isolation", cwd=checkout, status=1, ATTN_BUILD_PIPELINE="no"
    )


def test_other_deep_gemm_headers_are_refused(tmp_path):
    (tmp_path / "other.cuh").write_text("#pragma once")
    with pytest.raises(ValueError, match="not the pinned commit's"):
        toolchain.check_deep_gemm(tmp_path)


def test_a_malformed_arch_list_stops_the_build(checkout, run, tmp_path):
    command = (sys.executable, "-m", "build", "--no-isolation", "-w", "-o", tmp_path, "packages/vsa")
    log = run(*command, cwd=checkout, status=1, TORCH_CUDA_ARCH_LIST="90a")
    assert "error: TORCH_CUDA_ARCH_LIST is '90a'" in log
    assert "Traceback" not in log


def test_a_release_refuses_a_local_path(checkout, run, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "-w", "-o", tmp_path, cwd=checkout)
    with pytest.raises(SystemExit, match="requires 'attn-core @ file://"):
        release.check(next(tmp_path.glob("*.whl")))


QUIET_PROGRAM = """
import sys, torch
started = []
spawning = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec")
sys.addaudithook(lambda event, args: event in spawning and started.append(args))
import attn_core, attn_sparse_mla_v4, attn_vsa
from attn_sparse_mla_v4.compat import flash_mla
x = torch.ones(1, 64, 1, 64, requires_grad=True)
attn_vsa.video_sparse_attention(x, x, x, grid=(4, 4, 4), topk=1).sum().backward()
kv = attn_core.KVPool(attn_sparse_mla_v4.allocate_cache(1, 2), torch.zeros(1, 1, dtype=torch.int32))
attn_core.sparse_mla(torch.ones(1, 8, 512), kv)
imported = [name for name in ("triton", "tvm_ffi") if name in sys.modules]
print(started, imported, "_images" in open("/proc/self/maps").read())
"""
LOADING_PROGRAM = """
from attn_core._dispatch import images
from attn_core._dispatch.devices import Device
vsa, mla = (images.load(name, Device("cuda", (10, 0))) for name in ("attn_vsa", "attn_sparse_mla_v4"))
print(callable(vsa.forward) and callable(mla.attend))
"""


def test_installed_from_a_folder_of_wheels(dist, venv):
    venv.install("--no-index", "--find-links", dist, "attn-kernels[all]")
    assert "backend  vsa.cpu" in venv.run("attn", "demo")
    assert "backend  reference" in venv.run("attn", "demo", "mla")
    if sys.platform != "linux":
        return
    assert venv.run("python", "-c", QUIET_PROGRAM, ATTN_AOT_ONLY="1").strip() == "[] [] False"
    assert venv.run("python", "-c", LOADING_PROGRAM).strip() == "True"

    assert re.search(r"sm_100a +intact", venv.run("attn", "doctor"))
    next(venv.folder.rglob("sm_100a.so")).write_bytes(b"damaged")
    assert "sm_100a.so is corrupt" in venv.run("attn", "doctor", status=1)
    assert "backend  vsa.cpu" in venv.run("attn", "demo", "--grid", "4,8,8")


def test_installed_twice_from_a_git_url_with_extras(checkout, venv):
    for _ in range(2):
        venv.install(f"attn-kernels[vsa] @ git+file://localhost{checkout}")
    assert "backend  vsa.cpu" in venv.run("attn", "demo", "--grid", "4,8,8")
    installed = venv.run("python", "-m", "pip", "freeze")
    assert "#subdirectory=packages/vsa" in installed
    assert "#subdirectory=packages/sparse-mla-v4" not in installed


def test_installed_from_one_git_url_per_package(checkout, venv):
    url = f"git+file://localhost{checkout}#subdirectory=packages"
    venv.install(f"attn-core @ {url}/attn-core")
    assert "no installed plugin has a demo" in venv.run("attn", "demo", status=1)
    venv.install(f"attn-vsa @ {url}/vsa")
    assert "backend  vsa.cpu" in venv.run("attn", "demo", "--grid", "4,8,8")


def test_the_manuals_plugin_installs_is_chosen_and_conforms(checkout, dist, venv):
    example = checkout / "docs/example-plugin"
    venv.install("--find-links", dist, example)
    assert json.loads(venv.run("attn", "explain", "--json"))["selected"] == "example.sdpa"
    summary = venv.run("python", "-m", "pytest", "-q", "-c", example / "pyproject.toml", example / "test_example.py")
    assert re.search(r"\b48 passed, 240 skipped", summary)
