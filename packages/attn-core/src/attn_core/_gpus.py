"""Facts about NVIDIA's architectures, for GPUs that are described and so cannot be queried."""

import difflib
import re
from typing import NamedTuple

from attn_core._errors import one_of


class Architecture(NamedTuple):
    shared_kib: int
    """The shared memory that a block can opt in to."""
    tensor_cores: str
    """The fastest kind of instruction. Every row has mma.sync, and no other kind outlives its generation."""
    products: tuple[str, ...]


_RTX = {30: (50, 60, 70, 80, 90), 40: (50, 60, 70, 80, 90), 50: (50, 60, 70, 80, 90)}
_GEFORCE = {series: tuple(f"RTX {series}{model}" for model in ("", *models)) for series, models in _RTX.items()}

ARCHITECTURES = {
    (8, 0): Architecture(163, "mma.sync", ("A100", "A800", "A30")),
    (8, 6): Architecture(99, "mma.sync", ("A10", "A10G", "A40", "RTX A6000", *_GEFORCE[30])),
    (8, 7): Architecture(163, "mma.sync", ("Orin",)),
    (8, 9): Architecture(99, "mma.sync", ("L40", "L40S", "L4", "RTX 6000 Ada", *_GEFORCE[40])),
    (9, 0): Architecture(227, "wgmma", ("H100", "H200", "H800", "H20", "GH200")),
    (10, 0): Architecture(227, "tcgen05", ("B200", "GB200")),
    (10, 3): Architecture(227, "tcgen05", ("B300", "GB300")),
    (11, 0): Architecture(227, "tcgen05", ("Thor",)),
    (12, 0): Architecture(99, "mma.sync", (*_GEFORCE[50], "RTX PRO 6000")),
    (12, 1): Architecture(99, "mma.sync", ("GB10", "DGX Spark")),
}
_ADORNMENTS = r"nvidia|geforce|jetson|drive|agx|blackwell|laptop|gpu|ti|super|sxm\d?|pcie|nvl|hbm\w*|\d+gb"


def architecture(capability: tuple[int, int]) -> Architecture:
    """One that is not listed has its generation's instructions and the least of its shared memory."""
    if capability in ARCHITECTURES:
        return ARCHITECTURES[capability]
    kin = [each for (major, _), each in ARCHITECTURES.items() if major == capability[0]]
    return min(kin, default=Architecture(99 if capability >= (8, 0) else 48, "mma.sync", ()))._replace(products=())


def _plain(name: str) -> str:
    words = re.split(r"[\s_-]+", name.lower())
    return re.sub(r"(?<=\d)(ti|super)+$", "", "".join(word for word in words if not re.fullmatch(_ADORNMENTS, word)))


def capability_of(gpu: str) -> tuple[int, int]:
    """Of "sm90", "sm_90a", "9.0" or a product's name, in any letter case."""
    if match := re.fullmatch(r"(?:sm_?(\d{1,2})|(\d{1,2})\.)(\d)[af]?", gpu.strip().lower()):
        return int(match[1] or match[2]), int(match[3])
    known = {_plain(name): (name, key) for key, each in ARCHITECTURES.items() for name in each.products}
    if _plain(gpu) in known:
        return known[_plain(gpu)][1]
    known |= {f"sm{major}{minor}": (f"sm{major}{minor}", (major, minor)) for major, minor in ARCHITECTURES}
    nearest = [known[name][0] for name in difflib.get_close_matches(_plain(gpu), known, n=4, cutoff=0)]
    raise ValueError(
        f"gpu is {gpu!r}; it takes an architecture such as sm90 or 9.0, or a known name. The nearest: {one_of(nearest)}"
    )
