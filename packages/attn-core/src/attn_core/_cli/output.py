from collections.abc import Sequence

from rich import box
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from attn_core.plugin.cli import console, say


def show_table(title: str, lines: Sequence[Sequence[str]]) -> None:
    """The first line is the header."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in lines[0]:
        table.add_column(heading, overflow="fold")
    for line in lines[1:]:
        table.add_row(*line)
    say(title, "bold")
    console().print(table)


def progress() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    screen = console(stderr=True)
    return Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal)
