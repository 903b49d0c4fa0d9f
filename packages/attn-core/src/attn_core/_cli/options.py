"""Options that the subcommands share."""

import tempfile
from pathlib import Path
from typing import Any

import typer


def path_option(*names: str, help: str) -> Any:
    """It expands `~`, which a shell leaves as it is in `--out=~/results` and between quotes."""
    return typer.Option(*names, help=help, callback=lambda path: path and path.expanduser())


def make_out(folder: Path) -> None:
    """Call it before long work, whose results would otherwise be lost."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"out is {str(folder)!r} ({error.strerror}); it takes a folder that can be written") from None
