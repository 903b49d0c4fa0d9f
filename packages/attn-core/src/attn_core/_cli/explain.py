"""`attn explain`."""

import json
from typing import Annotated

import torch
import typer

from attn_core import _device, _settings
from attn_core._cli.output import say
from attn_core._declarations import Call
from attn_core._errors import one_of
from attn_core._ops.block_sparse import BLOCK_SIZES
from attn_core._registry import registry
from attn_core._resolution import Explanation, explain_call

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
    **dict.fromkeys(("fp32", "float32"), torch.float32),
}


def _as_json(explanation: Explanation) -> str:
    candidates = [
        {"name": each.name, "supported": each.supported, "reasons": each.reasons} for each in explanation.candidates
    ]
    call = explanation.call
    return json.dumps(
        {"op": call.op, "call": str(call), "selected": explanation.selected, "candidates": candidates}, indent=2
    )


def explain(
    op: Annotated[str | None, typer.Option(help="By default every op, or attention with --json.")] = None,
    gpu: Annotated[str | None, typer.Option(help="Ask for another GPU, such as sm90, as if all were built.")] = None,
    dtype: Annotated[str, typer.Option(help="bf16, fp16 or fp32.")] = "bf16",
    head_dim: Annotated[int, typer.Option(min=1)] = 128,
    block_size: int = 64,
    d_qk: Annotated[int, typer.Option(min=1, help="The width of a row of sparse_mla.")] = 512,
    training: Annotated[bool, typer.Option("--training", help="Gradients are needed.")] = False,
    backend: Annotated[str | None, typer.Option(help="Pin this backend.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say which backend would serve a call, and why not the others."""
    if dtype.lower() not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}; it takes {one_of(_DTYPES)}")
    if block_size not in BLOCK_SIZES:
        raise ValueError(f"block size is {block_size}; it takes {one_of(BLOCK_SIZES)}")
    device = _device.query(_device.default_device()) if gpu is None else _device.describe(gpu)
    pinned, source = (_settings.pinned_backend(), "ATTN_BACKEND") if backend is None else (backend, "backend")
    sizes = {"head_dim": head_dim, "block_size": block_size, "d_qk": d_qk}
    every_op = [name for name, each in registry().ops.items() if each.differentiable or not training]
    if op is not None and training and not registry().op(op).differentiable:
        raise ValueError(f"op is {op!r}, which has no gradients; with --training it takes {one_of(every_op)}")

    for name in [op] if op is not None else ["attention"] if as_json else every_op:
        dims = tuple((dim, sizes.get(dim, typical)) for dim, typical in registry().op(name).dims.items())
        explanation = explain_call(Call(name, device, _DTYPES[dtype.lower()], dims, (), training), pinned, source)
        say(_as_json(explanation) if as_json else f"{explanation}\n")
