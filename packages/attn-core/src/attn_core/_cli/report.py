"""report.md: the latest results of `attn verify` and `attn bench` in one folder, as one text for a bug tracker."""

import contextlib
from pathlib import Path

from attn_core._cli.doctor import machine
from attn_core._dispatch import devices, discovery, images

FOLDER = Path("attn-results")


def facts() -> dict[str, str]:
    """The machine, and the images that serve on it."""
    device = devices.query(devices.default_device())
    found = machine() | ({"architecture": device.arch} if device.capability else {})
    for package in discovery.registry().packages_with_images:
        with contextlib.suppress(images.ImageError):
            image = images.find(package, device)
            found[f"{package} image"] = f"{image.target} {image.sha256[:12]} (CUDA {image.cuda_major})"
    return found


def join(folder: Path) -> None:
    paths = {name: folder / f"{name}.md" for name in ("verify", "bench")}
    texts = {name: path.read_text("utf-8", errors="replace") for name, path in paths.items() if path.exists()}
    sections = (f"# attn {name}\n\n" + texts.get(name, "It has not run.\n") for name in paths)
    (folder / "report.md").write_text("\n".join(sections), encoding="utf-8")
