"""report.md: the latest results of `attn verify` and `attn bench` in one folder, as one text for a bug tracker."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from attn_core._cli.doctor import machine
from attn_core._dispatch import devices, images
from attn_core._dispatch.discovery import registry

FOLDER = Path("attn-results")
_PARTS = ("verify", "bench")


def facts() -> dict[str, str]:
    """The machine, and the images that serve on it."""
    device = devices.query(devices.default_device())
    found = machine() | ({"architecture": device.arch} if device.capability else {})
    for package in registry().packages_with_images:
        with contextlib.suppress(images.ImageError):
            image = images.find(package, device)
            found[f"{package} image"] = f"{image.target} {image.sha256[:12]} (CUDA {image.cuda_major})"
    return found


def _sections(folder: Path) -> Iterator[str]:
    for name in _PARTS:
        path = folder / f"{name}.md"
        text = path.read_text(encoding="utf-8", errors="replace") if path.exists() else "It has not run.\n"
        yield f"# attn {name}\n\n{text}"


def join(folder: Path) -> None:
    (folder / "report.md").write_text("\n".join(_sections(folder)), encoding="utf-8")
