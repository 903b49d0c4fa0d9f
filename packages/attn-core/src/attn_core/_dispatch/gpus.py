"""Facts about NVIDIA's architectures, for GPUs that are described and so cannot be queried."""

import difflib
import re
from typing import NamedTuple

from attn_core._dispatch.errors import one_of


class Architecture(NamedTuple):
    shared_kib: int
    """The shared memory that a block can opt in to."""
    tensor_cores: str
    """The fastest kind of instruction. Every row has mma.sync, and no other kind outlives its generation."""
    products: tuple[str, ...]


def _rtx(pattern: str, models: str) -> tuple[str, ...]:
    return tuple(f"RTX {pattern.format(model)}" for model in models.split())


_GEFORCE = {series: (f"RTX {series}", *_rtx(f"{series}{{}}", "50 60 70 80 90")) for series in (30, 40, 50)}
_AMPERE = _rtx("A{}", "400 500 1000 2000 3000 4000 4500 5000 5500 6000")
_ADA = _rtx("{} Ada", "500 1000 2000 3000 3500 4000 4500 5000 5880 6000")
_BLACKWELL = _rtx("PRO {}", "500 1000 2000 3000 4000 4500 5000 6000")

ARCHITECTURES = {
    (8, 0): Architecture(163, "mma.sync", ("A100", "A800", "A30")),
    (8, 6): Architecture(99, "mma.sync", ("A2", "A10", "A10G", "A16", "A40", *_AMPERE, *_GEFORCE[30])),
    (8, 7): Architecture(163, "mma.sync", ("Orin",)),
    (8, 9): Architecture(99, "mma.sync", ("L40", "L40S", "L4", "L20", "L2", *_ADA, *_GEFORCE[40])),
    (9, 0): Architecture(227, "wgmma", ("H100", "H200", "H800", "H20", "GH200")),
    (10, 0): Architecture(227, "tcgen05", ("B200", "GB200")),
    (10, 3): Architecture(227, "tcgen05", ("B300", "GB300")),
    (11, 0): Architecture(227, "tcgen05", ("Thor",)),
    (12, 0): Architecture(99, "mma.sync", (*_GEFORCE[50], *_BLACKWELL)),
    (12, 1): Architecture(99, "mma.sync", ("GB10", "DGX Spark")),
}
_OLDER = {(7, 0): ("V100", "V100S"), (7, 5): ("T4", "T4G", *_rtx("20{}", "60 70 80"))}
_ADORNMENTS = (
    r"nvidia|geforce|tesla|jetson|drive|agx|nano|nx|blackwell|laptop|gpu|ti|super|sxm\d?|pcie|nvl|hbm\w*|\d+gb?|3e|ac"
    r"|d|v2|sff|generation|workstation|server|edition|max|q|\d+[qc]"
)
# What `nvidia-smi -L` puts around a name, and a MIG instance's size.
_SURROUNDINGS = r"^gpu \d+:|\(.*\)|\bmig\b.*"


def architecture(capability: tuple[int, int]) -> Architecture:
    """One that is not listed has its generation's instructions and the least of its shared memory."""
    if capability in ARCHITECTURES:
        return ARCHITECTURES[capability]
    kin = [each for (major, _), each in ARCHITECTURES.items() if major == capability[0]]
    return min(kin, default=Architecture(99 if capability >= (8, 0) else 48, "mma.sync", ()))._replace(products=())


def _plain(name: str) -> str:
    words = re.split(r"[\s_-]+", re.sub(_SURROUNDINGS, "", name.strip().lower()))
    return re.sub(r"(?<=\d)(ti|super|d)+$", "", "".join(word for word in words if not re.fullmatch(_ADORNMENTS, word)))


def capability_of(gpu: str) -> tuple[int, int]:
    """Of "sm90", "sm_90a", "9.0" or a product's name, in any letter case."""
    if match := re.fullmatch(r"(?:sm_?(\d{1,2})|(\d{1,2})\.)(\d)[af]?", gpu.strip().lower()):
        return int(match[1] or match[2]), int(match[3])
    products = {key: each.products for key, each in ARCHITECTURES.items()} | _OLDER
    known = {_plain(name): (name, key) for key, names in products.items() for name in names}
    if _plain(gpu) in known:
        return known[_plain(gpu)][1]
    known |= {f"sm{major}{minor}": (f"sm{major}{minor}", (major, minor)) for major, minor in ARCHITECTURES}
    nearest = [known[name][0] for name in difflib.get_close_matches(_plain(gpu), known, n=4, cutoff=0)]
    raise ValueError(
        f"gpu is {gpu!r}; it takes an architecture such as sm90 or 9.0, or a known name. The nearest: {one_of(nearest)}"
    )
