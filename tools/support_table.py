"""Rewrites the support table from the installed packages' declarations: python tools/support_table.py"""

import re
from collections.abc import Collection
from pathlib import Path

from attn_core._dispatch.declarations import REFERENCE, Evidence, Implementation
from attn_core._dispatch.discovery import registry
from attn_core._dispatch.errors import short_name

PAGE = Path(__file__).resolve().parent.parent / "docs/reference/support.md"
_SECTION = re.compile(r"(?<=<!-- support table -->\n).*?(?=<!-- end of support table -->)", re.DOTALL)


def _listing(values: Collection[object] | None) -> str:
    if isinstance(values, range):
        return f"{values[0]} to {values[-1]} by {values.step}"
    return "any" if values is None else ", ".join(short_name(value) for value in values)


def _cells(implementation: Implementation) -> tuple[str, ...]:
    supports, evidence = implementation.supports, implementation.evidence
    backward = registry().op(implementation.op).backward
    groups = {kind: [arch for arch, each in evidence.items() if each is kind] for kind in Evidence}
    devices = "<br>".join(f"{_listing(archs)}: {kind.value}" for kind, archs in groups.items() if archs)
    dims = "<br>".join(f"{name} {_listing(sizes)}" for name, sizes in supports.dims.items())
    return (
        f"`{implementation.name}`",
        devices or "any",
        _listing(supports.dtypes),
        dims or "any",
        _listing(supports.features),
        "yes" if supports.backward else f"by `{backward}`" if backward else "no",
    )


def with_current_table(text: str) -> str:
    header = "| Op | Backend | Devices and evidence | Dtypes | Sizes | Features | Backward |\n" + "|---" * 7 + "|\n"
    ops: dict[tuple[str, ...], list[str]] = {}  # auxiliary ones share a row where all else is equal
    for op in registry().ops.values():
        for each in registry().ranked(op.name):
            if not op.auxiliary or each.name != REFERENCE:
                ops.setdefault(("" if op.auxiliary else op.name, *_cells(each)), []).append(f"`{op.name}`")
    table = header + "".join(f"| {' | '.join([', '.join(names), *cells[1:]])} |\n" for cells, names in ops.items())
    return _SECTION.sub(lambda _: table, text)


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
