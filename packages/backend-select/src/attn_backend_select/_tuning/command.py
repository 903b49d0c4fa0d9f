import itertools
import os
from typing import Annotated

import torch
import typer

from attn_backend_select._tuning import tuning_file
from attn_backend_select._tuning.sparse_workloads import BlockSparseShape, MlaShape
from attn_backend_select._tuning.workloads import STANDARD, Shape
from attn_core.plugin import bench, checks, default_device, ranking
from attn_core.plugin.cli import check_attention, dtype_named, layout_named, say

_ROUNDS = 7
_DENSE = ("batch", "kv_heads", "head_dim", "lse", "training")
# Besides the queries, keys, heads and dtype, which all take.
_OPTIONS = {
    "attention": (*_DENSE, "value_dim", "layout", "causal", "window", "softcap", "dropout", "standard"),
    "block_sparse_attention": (*_DENSE, "listed", "block_size"),
    "sparse_mla": ("listed", "extra_listed", "d_qk", "fp8_cache"),
}
AnyShape = Shape | BlockSparseShape | MlaShape
Sizes = Annotated[list[int] | None, typer.Option(min=1, help="Repeatable.")]


def _tune(shape: AnyShape, device: torch.device) -> bool:
    workload = shape.workload(device)
    entries = bench.run_race(workload.race(), device, _ROUNDS).entries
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


def _tune_if_it_fits(shape: AnyShape, device: torch.device) -> bool:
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


def _check_options(op: str, context: typer.Context) -> None:
    if op not in _OPTIONS:
        raise ValueError(f"op is {op!r}; attn tune takes {checks.one_of(_OPTIONS)}")
    foreign = {name for each in _OPTIONS.values() for name in each} - set(_OPTIONS[op])
    for parameter in context.command.params:
        if parameter.name in foreign and (value := context.params[parameter.name]) not in (parameter.default, (), None):
            raise ValueError(f"{parameter.opts[0]} is {value!r}; it takes no value with --op {op}")


def _checked_listed(name: str, listed: int | None, keys: int) -> int:
    if listed is None or listed > keys:
        raise ValueError(f"{name} is {listed}; it takes the number of keys that a query lists, from 1 to {keys}")
    return listed


def tune(
    context: typer.Context,
    op: Annotated[str, typer.Option(help="attention, block_sparse_attention or sparse_mla.")] = "attention",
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
    listed: Annotated[int | None, typer.Option(min=1, help="The keys that each query of a sparse op lists.")] = None,
    block_size: int = 64,
    extra_listed: Annotated[int | None, typer.Option(min=1, help="Those in sparse_mla's second pool.")] = None,
    d_qk: Annotated[int, typer.Option(min=1, help="The width of a row of sparse_mla.")] = 512,
    fp8_cache: Annotated[bool, typer.Option("--fp8-cache", help="sparse_mla reads FP8 rows.")] = False,
    standard: Annotated[bool, typer.Option("--standard", help="The shapes of `attn bench select`.")] = False,
) -> None:
    """Check and time the valid backends for each mix of --batch (4), --queries and --keys. Store the results."""
    _check_options(op, context)
    check_attention(heads, kv_heads or heads, dropout)
    if layout_named(layout) not in ("dense", "packed"):
        raise ValueError(f"layout is {layout!r}; attn tune takes bshd or thd")
    if softcap is not None and not 0 < softcap < torch.inf:
        raise ValueError(f"softcap is {softcap}; it takes a finite number above 0")
    if bool(queries) == standard:
        raise ValueError(f"queries is {queries or None}; attn tune takes either --queries, such as 2048, or --standard")
    if pinned := ranking.pinned_backend():
        raise ValueError(f"ATTN_BACKEND is {pinned!r}; attn tune takes it unset")
    checks.checked_block_size(block_size)
    kv_heads, kind, is_packed = kv_heads or heads, dtype_named(dtype), layout_named(layout) == "packed"

    def shape_of(count: int, length: int, key_count: int) -> AnyShape:
        if op == "attention":
            options = (value_dim, causal, window, softcap, dropout, is_packed, lse, training, kind)
            return Shape(count, length, key_count, heads, kv_heads, head_dim, *options)
        first = _checked_listed("listed", listed, key_count)
        if op == "block_sparse_attention":
            return BlockSparseShape(
                count, length, key_count, first, heads, kv_heads, head_dim, block_size, lse, training, kind
            )
        more = () if extra_listed is None else (_checked_listed("extra_listed", extra_listed, key_count),)
        return MlaShape(length, key_count, (first, *more), heads, d_qk, fp8_cache, kind)

    sizes = itertools.product(batch or [4], queries or [], keys or [0])
    shapes = STANDARD if standard else [shape_of(count, length, each or length) for count, length, each in sizes]
    _check_destination()

    stored = [_tune_if_it_fits(shape, default_device()) for shape in shapes]
    say(f"Stored {sum(stored)} of {len(stored)} in {tuning_file.path()}")
    if not all(stored):
        raise typer.Exit(1)
