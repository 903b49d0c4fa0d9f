"""The file of `attn tune`. docs/guide/backends.md gives its format."""

import json
import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from attn_core.plugin import Call, checks, ranking

FORMAT = 1
_KEY = ("gpu", "versions", "call")
# Format 1 names these, whatever else Details may come to hold. A traced call shares the eager one's entry.
_DETAILS = ("batch", "heads", "kv_heads", "queries", "keys", "is_square", "value_dim", "dropout", "layout")

Entry = dict[str, Any]


class Measured(NamedTuple):
    seconds: Mapping[str, float]
    wrong: Mapping[str, str]


def path() -> Path:
    return ranking.cache_dir() / "tuning.json"


def _key(call: Call, versions: ranking.Versions) -> Entry:
    described = {
        "op": call.op,
        "dtype": checks.short_name(call.dtype),
        **dict(call.dims),
        "features": list(call.features),
    }
    return {
        "gpu": f"{call.device.name} {call.device.arch}".strip(),
        "versions": {**ranking.plugin_versions(), **{name: str(version) for name, version in versions.items()}},
        "call": {**described, "training": call.needs_grad, **{name: getattr(call.details, name) for name in _DETAILS}},
    }


def _is_entry(entry: object) -> bool:
    kinds = {"gpu": str, "versions": dict, "call": dict, "seconds": dict, "wrong": dict}
    return (
        isinstance(entry, dict)
        and all(isinstance(entry.get(name), kind) for name, kind in kinds.items())
        and all(type(x) in (int, float) and 0 < x < math.inf for x in entry["seconds"].values())
    )


def read() -> list[Entry]:
    """Raises ValueError, with the remedy, for a file that this release cannot use."""
    file = path()
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"tuning file {file} is corrupt ({error}); move or delete it") from None
    number = content.get("format") if isinstance(content, dict) else None
    if type(number) is int and number > FORMAT:
        raise ValueError(f"tuning file {file} has format {number}, newer than {FORMAT}; upgrade, or move it")
    entries = content.get("entries") if type(number) is int and number == FORMAT else None
    if not isinstance(entries, list) or not all(map(_is_entry, entries)):
        raise ValueError(f"tuning file {file} is corrupt (unexpected content); move or delete it")
    return entries


def measured(call: Call, versions: ranking.Versions) -> Measured:
    """Nothing for a described device, so that an answer about one is the same everywhere."""
    if call.device.described or call.details is None or not os.path.lexists(path()):
        return Measured({}, {})
    try:
        entries = read()
    except ValueError as error:
        ranking.warn_once(f"{error}. Until then the rules choose.")
        entries = []
    key = _key(call, versions)
    entry = next((each for each in entries if all(each[name] == key[name] for name in _KEY)), None)
    return Measured({}, {}) if entry is None else Measured(entry["seconds"], entry["wrong"])


def store(call: Call, versions: ranking.Versions, result: Measured) -> None:
    """Replaces the call's entry and keeps the others, also those that another process adds meanwhile."""
    from filelock import FileLock

    file, key = path().resolve(), _key(call, versions)
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"), tempfile.TemporaryDirectory(dir=file.parent) as folder:
        others = [each for each in read() if any(each[name] != key[name] for name in _KEY)]
        draft = Path(folder) / file.name
        with draft.open("w", encoding="utf-8") as stream:
            json.dump({"format": FORMAT, "entries": [*others, key | result._asdict()]}, stream, indent=1)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
