"""Records of `attn verify`: one small file per backend, image, GPU and driver."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

from attn_core._dispatch import declarations, devices, errors, images, settings

RECORD_FORMAT = 1


def records_dir() -> Path:
    # Each format has its own folder, so that releases can share a cache without rewriting each other's files.
    return settings.cache_dir() / "verified" / f"v{RECORD_FORMAT}"


def _subject(implementation: declarations.Implementation, device: devices.Device) -> dict[str, str]:
    return {
        "op": implementation.op,
        "backend": implementation.name,
        "image": images.find(implementation.images, device).sha256 if implementation.images else "",
        "gpu": f"{device.name} {device.arch}",
        "driver": devices.driver_version(),
    }


def _path(subject: dict[str, str]) -> Path:
    return records_dir() / f"{hashlib.sha256(json.dumps(subject, sort_keys=True).encode()).hexdigest()[:32]}.json"


def read(path: Path) -> bool:
    """Whether the recorded run passed. Raises ValueError, with the remedy, if the file is no record."""
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        if record["format"] != RECORD_FORMAT or not isinstance(record["passed"], bool):
            raise ValueError("unexpected content")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cache file {path} is corrupt ({error}); delete it or run `attn verify` again") from None
    return record["passed"]


def outcome(implementation: declarations.Implementation, device: devices.Device) -> bool | None:
    """Whether `attn verify` passed for this very image, GPU and driver; None if it has not run."""
    path = _path(_subject(implementation, device))
    if not os.path.exists(path):
        return None
    try:
        return read(path)
    except ValueError as error:
        errors.warn_once(str(error))
        return None


def record(implementation: declarations.Implementation, device: devices.Device, passed: bool) -> None:
    subject = _subject(implementation, device)
    path = _path(subject)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_text(json.dumps({"format": RECORD_FORMAT, **subject, "passed": passed}, indent=2) + "\n")
        draft.replace(path)
