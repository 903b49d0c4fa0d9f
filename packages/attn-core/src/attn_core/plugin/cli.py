"""Options and printing for the subcommands and demos of `attn`. Text is never read as markup."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import typer
from rich.console import Console

from attn_core._dispatch.errors import one_of

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
    **dict.fromkeys(("fp32", "float32"), torch.float32),
}
_LAYOUTS = {
    **dict.fromkeys(("bshd", "bhsd", "sbhd", "dense"), "dense"),
    **dict.fromkeys(("thd", "packed"), "packed"),
    "padded": "padded",
    "paged": "paged",
}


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


def dtype_named(name: str) -> torch.dtype:
    if name.lower() not in _DTYPES:
        raise ValueError(f"dtype is {name!r}; it takes {one_of(_DTYPES)}")
    return _DTYPES[name.lower()]


def layout_named(name: str) -> str:
    if name.lower() not in _LAYOUTS:
        raise ValueError(f"layout is {name!r}; it takes {one_of(_LAYOUTS)}")
    return _LAYOUTS[name.lower()]


def check_attention(heads: int, kv_heads: int, dropout: float) -> None:
    if heads % kv_heads:
        raise ValueError(f"kv-heads is {kv_heads}; it takes a divisor of the {heads} heads")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout}; it takes a probability from 0, below 1")


def console(*, stderr: bool = False) -> Console:
    result = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = 160
    return result


def say(text: str = "", style: str | None = None, *, stderr: bool = False) -> None:
    console(stderr=stderr).print(text, style=style, soft_wrap=True)


def report(title: str, **lines: object) -> None:
    """A demo's result: a heading, and a line for each keyword."""
    say(title, "bold")
    say("\n".join(f"  {name:9}{text}" for name, text in lines.items()))


def running_on(backend: str | None, device: torch.device) -> str:
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    return f"{backend}, on {where}{' (plain PyTorch, not built for speed)' * (backend == 'reference')}"
