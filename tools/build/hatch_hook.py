"""The build hook of every plugin with kernels. Its settings in pyproject.toml:

package: the import package that receives `_images`.
sources: for each folder of `.cu` files or pattern of such, its targets, as in `"csrc/*/sm90" = ["90a"]`.
switches: optional. For each environment variable, the folders that a value of 0 leaves out.
deep_gemm: optional. The folders that need DeepGEMM's headers.
"""

import contextlib
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parent))
from attn_build import archs, images, toolchain


@contextlib.contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None


class ImageHook(BuildHookInterface):  # type: ignore[type-arg]
    _staging: tempfile.TemporaryDirectory[str] | None = None

    def _switched_off(self) -> dict[str, list[str]]:
        switches: dict[str, list[str]] = self.config.get("switches", {})
        values = {name: os.environ.get(name, "").strip() or "1" for name in switches}
        for name, value in values.items():
            if value not in ("0", "1"):
                raise ValueError(f"{name} is {value!r}; it takes 1 or 0")
        return {name: folders for name, folders in switches.items() if values[name] == "0"}

    def _listed(self) -> dict[archs.Arch, list[str]]:
        """Each listed architecture with its source folders, which may be none."""
        left_out = {folder for folders in self._switched_off().values() for folder in folders}
        sources = {folder: targets for folder, targets in self.config["sources"].items() if folder not in left_out}
        return {
            arch: [folder for folder, targets in sources.items() if arch.name in targets]
            for arch in archs.parse(os.environ.get(archs.VARIABLE))
        }

    def _needs_deep_gemm(self) -> bool:
        return any(folder in self.config.get("deep_gemm", ()) for each in self._listed().values() for folder in each)

    def dependencies(self) -> list[str]:
        with _without_traceback():
            is_compiled = any(self._listed().values())
            return toolchain.requirements(Path(self.root), self._needs_deep_gemm()) if is_compiled else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        with _without_traceback():
            self._add_images(version == "editable", build_data)

    def _add_images(self, editable: bool, build_data: dict[str, Any]) -> None:
        project, package, listed = Path(self.root), self.config["package"], self._listed()
        plan = {arch: folders for arch, folders in listed.items() if folders}
        for arch in listed.keys() - plan.keys():
            self.app.display_warning(f"{package} has no tuned kernel for sm_{arch.name}, so it gets no image")

        if plan:
            self._staging = tempfile.TemporaryDirectory()
            tools = toolchain.Toolchain.find(project, self._needs_deep_gemm())
            images.write_images(project, package, plan, tools, list(self._switched_off()), Path(self._staging.name))
        if editable:
            in_tree = project / "src" / package / "_images"
            shutil.rmtree(in_tree, ignore_errors=True)
            if self._staging:
                shutil.copytree(self._staging.name, in_tree)
                in_tree.chmod(0o755)
        elif self._staging:
            build_data["force_include"][self._staging.name] = f"{package}/_images"
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._staging:
            self._staging.cleanup()
