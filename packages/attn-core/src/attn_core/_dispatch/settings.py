"""Environment variables. They are read when needed, so a change takes effect at the next call."""

import os
from pathlib import Path

_SWITCH_VALUES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


VARIABLES = ("ATTN_BACKEND", "ATTN_AOT_ONLY", "ATTN_CHECK")
_RAW_NAMES = [os.environ.encodekey(name) for name in VARIABLES]


def fingerprint() -> tuple[object, ...]:
    """Changes whenever one of VARIABLES does. os.environ.get would cost a microsecond for each that is unset."""
    raw = getattr(os.environ, "_data", None)
    if raw is None:
        return tuple(map(os.environ.get, VARIABLES))
    return raw.get(_RAW_NAMES[0]), raw.get(_RAW_NAMES[1]), raw.get(_RAW_NAMES[2])


def switch(name: str) -> bool:
    value = os.environ.get(name, "")
    try:
        return _SWITCH_VALUES[value.strip().lower()]
    except KeyError:
        raise ValueError(f"{name} is {value!r}; it takes 1 or 0") from None


def pinned_backend() -> str | None:
    return os.environ.get("ATTN_BACKEND", "").strip() or None


def cache_dir() -> Path:
    if chosen := os.environ.get("ATTN_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attn-kernels"
