"""Ahead-of-time images: one shared library per architecture, listed in a package's manifest."""

import functools
import hashlib
import importlib.util
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_core._dispatch import devices, errors

MANIFEST_FORMAT = 1
_TARGET = re.compile(r"sm_(\d+)(\d)([af]?)")
_APART = {(8, 7), (10, 1)}  # Jetson's, whose machine code PyTorch counts as compatible with no other's


class ImageError(RuntimeError):
    """An image cannot be used. The message says what to do about it."""


@dataclass(frozen=True)
class Image:
    package: str
    target: str
    """As nvcc names it, such as "sm_90a"."""
    ptx: bool
    path: Path
    sha256: str
    cuda_major: int
    switched_off: tuple[str, ...] = ()
    """The build switches that left kernels out."""

    @property
    def capability(self) -> tuple[int, int]:
        major, minor, _ = _TARGET.findall(self.target)[0]
        return int(major), int(minor)

    def runs_on(self, capability: tuple[int, int]) -> bool:
        if self.target.endswith("a"):
            return capability == self.capability
        if self.ptx and not self.target.endswith("f"):
            return capability >= self.capability
        if _APART & {capability, self.capability}:
            return capability == self.capability
        return capability >= self.capability and capability[0] == self.capability[0]

    def check_intact(self) -> None:
        try:
            digest = hashlib.sha256(self.path.read_bytes()).hexdigest()
        except OSError as error:
            raise ImageError(f"image {self.path} is missing ({error.strerror}); reinstall {self.package}") from None
        if digest != self.sha256:
            raise ImageError(f"image {self.path} is corrupt (its checksum differs); reinstall {self.package}")


def folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ImageError(f"the package {package}, which should hold the images, is not installed; install it")
    return Path(spec.origin).parent / "_images"


def images_of(package: str) -> list[Image]:
    """The images that the package was built with. A build without any has no manifest."""
    manifest = folder_of(package) / "manifest.json"
    if not manifest.exists():
        return []
    try:
        content = json.loads(manifest.read_text(encoding="utf-8"))
        if content["format"] != MANIFEST_FORMAT:
            raise ImageError(
                f"manifest {manifest} has format {content['format']!r}; this attn-core reads {MANIFEST_FORMAT}; "
                "upgrade attn-core"
            )
        build = int(content["cuda"].split(".")[0]), tuple(content.get("switched_off", ()))
        images = [
            Image(package, each["target"], each["ptx"], manifest.parent / each["file"], each["sha256"], *build)
            for each in content["images"]
        ]
        for image in images:
            if not _TARGET.fullmatch(image.target):
                raise ValueError(f"unknown target {image.target!r}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ImageError(f"manifest {manifest} is corrupt ({error!r}); reinstall {package}") from None
    return images


def lacking(package: str, device: devices.Device) -> str:
    built, wanted = (
        errors.one_of(image.target for image in images_of(package)),
        ".".join(map(str, device.capability or ())),
    )
    return (
        f'{package} has no image for {device.arch} (it has {built}); reinstall it with TORCH_CUDA_ARCH_LIST="{wanted}"'
    )


def find(package: str, device: devices.Device) -> Image:
    """The package's best image for the device, checked against its manifest."""
    if device.capability is None:
        raise ImageError(f"device is {device.arch}; images run on NVIDIA GPUs")
    fitting = [image for image in images_of(package) if image.runs_on(device.capability)]
    if not fitting:
        raise ImageError(lacking(package, device))
    image = max(fitting, key=lambda image: (image.capability, image.target.endswith("a"), image.target))
    image.check_intact()
    driver = devices.driver_cuda_version()
    if driver and driver[0] < image.cuda_major:
        raise ImageError(
            f"image {image.target} was built with CUDA {image.cuda_major}, and the driver runs CUDA {driver[0]}; "
            "upgrade the driver, or rebuild with CUDA_HOME set to a toolkit that it runs"
        )
    return image


@functools.cache
def load(package: str, device: devices.Device) -> Any:
    """Load the image for a device. Its exported functions are attributes of the result."""
    image = find(package, device)
    try:
        import tvm_ffi

        return tvm_ffi.load_module(str(image.path))
    except Exception as error:
        raise ImageError(f"image {image.path} was rejected by the loader: {error}") from error
