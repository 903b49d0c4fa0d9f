import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tools"), str(ROOT / "tools" / "build")]


def run(*command, cwd, status=0, **settings):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "TORCH_CUDA_ARCH_LIST": "none", **settings}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert result.returncode == status, result.stdout[-6000:]
    return result.stdout


@pytest.fixture(name="run", scope="session")
def run_fixture():
    return run


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A repository of the working tree as it stands, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_symlink() or (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    for link in run("git", "ls-files", "--stage", "third_party", cwd=ROOT).splitlines():
        mode, commit, _, path = link.split()
        run("git", "update-index", "--add", "--cacheinfo", f"{mode},{commit},{path}", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Test", cwd=copy)
    return copy


@pytest.fixture(scope="session")
def borrowed_site(tmp_path_factory):
    """Links to this environment's packages other than ours, which saves each test a download of torch."""
    site = tmp_path_factory.mktemp("borrowed")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "attn" not in path.name and path.suffix != ".pth":
            (site / path.name).symlink_to(path)
    return site


@dataclass
class Venv:
    folder: Path

    def run(self, program, *arguments, **options):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, **options)

    def install(self, *arguments, **options):
        return self.run("python", "-m", "pip", "install", *arguments, **options)


@pytest.fixture
def venv(tmp_path, borrowed_site):
    """An environment outside the checkout with none of our packages."""
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    (site,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(f"{borrowed_site}\n")
    return Venv(tmp_path / "venv")
