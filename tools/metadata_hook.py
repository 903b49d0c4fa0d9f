"""Gives the root package its dependencies on the packages in this repository.

Where they come from depends on how the root is being built:

    a release (ATTN_RELEASE=1)         name~=version
    in one of pip's temporary clones   name @ git+ORIGIN@SHA#subdirectory=packages/X; the clone will be gone
    anywhere else                      name @ file://.../packages/X

A wheel built from the sdist takes them from PKG-INFO, without this hook.
"""

import os
import re
import subprocess
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

_CORE = "attn-core"
_PIP_FOLDERS = ("pip-install-", "pip-req-build-", "pip-wheel-")


def _git(root: Path, *arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=True).stdout.strip()


def _origin(root: Path) -> str:
    """As a URL that a requirement can hold."""
    url = _git(root, "remote", "get-url", "origin")
    if "://" not in url:
        url = Path(url).as_uri() if url.startswith("/") else "ssh://" + url.replace(":", "/", 1)
    return url.replace("file:///", "file://localhost/")


def _field(package: Path, name: str) -> str:
    return str(re.findall(rf'^{name} = "(.+)"$', (package / "pyproject.toml").read_text(), re.MULTILINE)[0])


def requirement(root: Path, package: Path) -> str:
    name = _field(package, "name")
    if os.environ.get("ATTN_RELEASE") == "1":
        return f"{name}~={_field(package, 'version')}"
    if (root / ".git").exists() and any(part.startswith(_PIP_FOLDERS) for part in root.parts[-2:]):
        return f"{name} @ git+{_origin(root)}@{_git(root, 'rev-parse', 'HEAD')}#subdirectory=packages/{package.name}"
    return f"{name} @ {package.as_uri()}"


class SiblingHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        packages = sorted(path.parent for path in root.glob("packages/*/pyproject.toml"))
        if not packages:
            return
        plugins = {package.name: requirement(root, package) for package in packages}
        metadata["dependencies"] = [plugins.pop(_CORE)]
        metadata["optional-dependencies"] = {
            **{extra: [each] for extra, each in plugins.items()},
            "all": list(plugins.values()),
        }
