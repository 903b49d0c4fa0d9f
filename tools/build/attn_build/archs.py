"""TORCH_CUDA_ARCH_LIST, in the union of the two grammars that PyTorch has for it."""

import ctypes
import re
from collections.abc import Iterable
from dataclasses import dataclass

VARIABLE = "TORCH_CUDA_ARCH_LIST"

# A capability with the suffixes that exist for it.
_SUFFIXES = {
    **dict.fromkeys(("3.5", "3.7", "5.0", "5.2", "5.3", "6.0", "6.1", "6.2", "7.0", "7.2", "7.5"), ""),
    **dict.fromkeys(("8.0", "8.6", "8.7", "8.8", "8.9"), ""),
    "9.0": "a",
    **dict.fromkeys(("10.0", "10.1", "10.3", "10.7", "11.0", "12.0", "12.1"), "af"),
}
# The fast instructions of these exist only in the `a` target, so a plain entry means that one.
_SPECIFIC_BY_DEFAULT = ("9.0", "10.0", "10.3")
_NAMES = {
    "kepler+tesla": "3.7",
    "kepler": "3.5+PTX",
    "maxwell+tegra": "5.3",
    "maxwell": "5.0 5.2+PTX",
    "pascal": "6.0 6.1+PTX",
    "volta+tegra": "7.2",
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere+tegra": "8.7",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell+tegra": "11.0",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "rubin": "10.7+PTX",
}
_WHOLE_VALUES = {
    "none": "",
    "common": "8.0 8.6 8.9 9.0 10.0 12.0",
    "all": "8.0 8.6 8.7 8.9 9.0 10.0 10.3 11.0 12.0 12.1",
}
_ENTRY = re.compile(r"(?P<capability>\d+\.\d)(?P<suffix>[af]?)(\((?P<virtual>\d+\.\d)[af]?\))?")


@dataclass(frozen=True, order=True)
class Arch:
    major: int
    minor: int
    suffix: str = ""
    ptx: bool = False

    @property
    def name(self) -> str:
        """Such as "90a"."""
        return f"{self.major}{self.minor}{self.suffix}"

    @property
    def oldest_cuda(self) -> tuple[int, int]:
        """The first toolkit that knows it, of those that we take."""
        if (self.major, self.minor) == (10, 7):
            return 13, 4
        if self.major == 11 or (self.major, self.minor) == (8, 8):
            return 13, 0
        return (12, 9) if self.suffix == "f" or (self.major, self.minor) in ((10, 3), (12, 1)) else (12, 8)

    @property
    def gencode(self) -> list[str]:
        codes = ["sm", "compute"] if self.ptx else ["sm"]
        return [f"-gencode=arch=compute_{self.name},code={code}_{self.name}" for code in codes]


def visible_capabilities() -> list[str]:
    """Asks the driver, which honours CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [
        f"{major.value}.{minor.value}"
        for device in range(count.value)
        if not driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
    ]


def _arch(capability: str, suffix: str = "", ptx: bool = False) -> Arch:
    major, minor = capability.split(".")
    return Arch(int(major), int(minor), suffix or "a" * (capability in _SPECIFIC_BY_DEFAULT), ptx)


def _expand(entry: str, value: str) -> list[Arch]:
    ptx = entry.lower().endswith("+ptx")
    core = entry.lower().removesuffix("+ptx")
    if core in _NAMES:
        return [
            arch
            for part in _NAMES[core].split()
            for arch in _expand(part.removesuffix("+PTX") + "+PTX" if ptx else part, value)
        ]
    match = _ENTRY.fullmatch(core)
    known = match and match["capability"] in _SUFFIXES and (match["virtual"] or match["capability"]) in _SUFFIXES
    if not match or not known or match["suffix"] not in _SUFFIXES[match["capability"]]:
        current = ", ".join(f"{name}[{ends}]" if ends else name for name, ends in _SUFFIXES.items() if float(name) >= 8)
        raise ValueError(
            f"{VARIABLE} is {value!r}, whose entry {entry!r} is no architecture. It takes 'none', 'native', or entries "
            "separated by ';' or spaces, such as '8.0;9.0a+PTX' or 'Hopper'. "
            f"Capabilities from 8.0, with their optional suffixes: {current}"
        )
    return [_arch(match["capability"], match["suffix"], ptx)]


def _merged(archs: Iterable[Arch]) -> list[Arch]:
    """One per target, with PTX if any mention asked for it."""
    return list({arch.name: arch for arch in sorted(archs)}.values())


def parse(value: str | None) -> list[Arch]:
    """Unset, empty or `native` means the visible GPUs, of which there may be none."""
    text = (value or "").strip()
    if text.lower() in ("", "native", "auto"):
        return _merged(_arch(capability) for capability in visible_capabilities())
    entries = _WHOLE_VALUES.get(text.lower(), text).replace(";", " ").split()
    if not entries and text.lower() != "none":
        entries = [text]
    return _merged(arch for entry in entries for arch in _expand(entry, text))
