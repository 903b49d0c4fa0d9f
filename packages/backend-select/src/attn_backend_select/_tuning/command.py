import itertools
import os
from typing import Annotated

import torch
import typer

from attn_backend_select._tuning import tuning_file
from attn_backend_select._tuning.workloads import STANDARD, Shape, Workload
from attn_core.plugin import bench, default_device, ranking
from attn_core.plugin.cli import check_attention, dtype_named, layout_named, say

_ROUNDS = 7
Sizes = Annotated[list[int] | None, typer.Option(min=1, help="Repeatable.")]


def _tune(shape: Shape, device: torch.device) -> bool:
    workload = Workload(shape, device)
    entries = bench.run_race(workload.race(with_choice=False), device, _ROUNDS).entries
    seconds = {each.name: each.seconds for each in entries if each.seconds}
    wrong = {each.name: each.failure for each in entries if each.failure}
    say(
        f"{shape}: "
        + ", ".join(f"{name} {bench.duration(seconds[name])}" for name in sorted(seconds, key=seconds.__getitem__))
    )
    for name, failure in wrong.items():
        say(f"  {name}: {failure}", "yellow")
    call, versions = workload.explain().call, ranking.library_versions()
    has_run = tuning_file.measured(call, versions).seconds
    # Storing the others' times alone would rank them above a backend that only had bad luck.
    if unlucky := [
        each.name
        for each in entries
        if each.is_out_of_memory or (each.failure and each.name in has_run and not each.is_wrong)
    ]:
        say(f"  Not stored, since {unlucky[0]} could not run this time", "yellow")
        return False
    if seconds:
        tuning_file.store(call, versions, tuning_file.Measured(seconds, wrong))
        ranking.forget_choices()
    return bool(seconds)


def _tune_if_it_fits(shape: Shape, device: torch.device) -> bool:
    try:
        return _tune(shape, device)
    except torch.OutOfMemoryError:
        say(f"{shape}: not stored, since the device ran out of memory", "yellow")
        return False


def _check_destination() -> None:
    tuning_file.read()
    folder = next(each for each in tuning_file.path().absolute().parents if each.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(
            f"the tuning file {tuning_file.path()} cannot be written; set ATTN_CACHE_DIR to a folder that can"
        )


def tune(
    queries: Sizes = None,
    keys: Annotated[list[int] | None, typer.Option(min=1, help="By default as many as queries. Repeatable.")] = None,
    batch: Sizes = None,
    heads: Annotated[int, typer.Option(min=1)] = 16,
    kv_heads: Annotated[int | None, typer.Option(min=1, help="By default as many as heads.")] = None,
    head_dim: Annotated[int, typer.Option(min=1)] = 128,
    value_dim: Annotated[int | None, typer.Option(min=1, help="By default the head dim.")] = None,
    dtype: Annotated[str, typer.Option(help="bf16, fp16 or fp32.")] = "bf16",
    layout: Annotated[str, typer.Option(help="bshd or thd (packed).")] = "bshd",
    causal: Annotated[bool, typer.Option("--causal")] = False,
    window: Annotated[int | None, typer.Option(min=0, help="The keys on each side.")] = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    lse: Annotated[bool, typer.Option("--lse", help="The calls return the lse.")] = False,
    training: Annotated[bool, typer.Option("--training", help="Time the backward too.")] = False,
    standard: Annotated[bool, typer.Option("--standard", help="The shapes of `attn bench select`.")] = False,
) -> None:
    """Check and time the valid backends for each mix of --batch (4), --queries and --keys. Store the results."""
    check_attention(heads, kv_heads or heads, dropout)
    if layout_named(layout) not in ("dense", "packed"):
        raise ValueError(f"layout is {layout!r}; attn tune takes bshd or thd")
    if softcap is not None and not 0 < softcap < torch.inf:
        raise ValueError(f"softcap is {softcap}; it takes a finite number above 0")
    if bool(queries) == standard:
        raise ValueError(f"queries is {queries or None}; attn tune takes either --queries, such as 2048, or --standard")
    if pinned := ranking.pinned_backend():
        raise ValueError(f"ATTN_BACKEND is {pinned!r}; attn tune takes it unset")
    shapes = (
        STANDARD
        if standard
        else tuple(
            Shape(
                count,
                length,
                key_count or length,
                heads,
                kv_heads or heads,
                head_dim,
                value_dim,
                causal,
                window,
                softcap,
                dropout,
                layout_named(layout) == "packed",
                lse,
                training,
                dtype_named(dtype),
            )
            for count, length, key_count in itertools.product(batch or [4], queries or [], keys or [0])
        )
    )
    _check_destination()

    stored = [_tune_if_it_fits(shape, default_device()) for shape in shapes]
    say(f"Stored {sum(stored)} of {len(stored)} in {tuning_file.path()}")
    if not all(stored):
        raise typer.Exit(1)
