import json
from dataclasses import replace
from typing import Annotated

import typer

from attn_core._cli.output import show_table
from attn_core._dispatch import declarations, devices, discovery, errors, gpus, libraries, resolution, settings
from attn_core._dispatch.details import Details, sizes_of
from attn_core.plugin import checks, cli

Size = Annotated[int, typer.Option(min=1)]


def _as_json(explanation: resolution.Explanation) -> dict[str, object]:
    candidates = [
        {"name": each.name, "supported": each.supported, "reasons": each.reasons} for each in explanation.candidates
    ]
    call = explanation.call
    return {"op": call.op, "call": str(call), "selected": explanation.selected, "candidates": candidates}


def _show_matrix(explanations: list[resolution.Explanation]) -> None:
    lines = [["GPU", "Such as", "Shared memory", "Selected", "Also valid"]]
    for explanation in explanations:
        device, selected = explanation.call.device, explanation.selected
        known = gpus.architecture(device.capability or (0, 0))
        others = ", ".join(each.name for each in explanation.candidates if each.supported and each.name != selected)
        lines.append([device.arch, known.products[0], f"{known.shared_kib} KiB", selected or "none", others])
    call = explanations[0].call
    show_table(f"{call.op}: {str(call).rpartition(', on ')[0]}", lines)


def explain(
    op: Annotated[str | None, typer.Option(help="By default every op, or attention with --json or --matrix.")] = None,
    gpu: Annotated[str | None, typer.Option(help="Ask for another GPU, such as sm103, 10.3 or B300.")] = None,
    matrix: Annotated[bool, typer.Option("--matrix", help="Ask for every known GPU.")] = False,
    assume: Annotated[
        list[str] | None, typer.Option(help="Only PyTorch and this, such as flash-attn==2.8.3, are there. Repeatable.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="bf16, fp16 or fp32.")] = "bf16",
    head_dim: Size = 128,
    value_dim: Annotated[int | None, typer.Option(min=1, help="By default the head dim.")] = None,
    batch: Size = 4,
    heads: Size = 16,
    kv_heads: Annotated[int | None, typer.Option(min=1, help="By default as many as heads.")] = None,
    queries: Size = 2048,
    keys: Annotated[int | None, typer.Option(min=1, help="By default as many as queries.")] = None,
    layout: Annotated[str, typer.Option(help="bshd, thd (packed), padded or paged.")] = "bshd",
    causal: Annotated[bool, typer.Option("--causal")] = False,
    dropout: float = 0.0,
    feature: Annotated[list[str] | None, typer.Option(help="Such as window, softcap or lse. Repeatable.")] = None,
    block_size: int = 64,
    d_qk: Annotated[int, typer.Option(min=1, help="The width of a row of sparse_mla.")] = 512,
    training: Annotated[bool, typer.Option("--training", help="Gradients are needed.")] = False,
    backend: Annotated[str | None, typer.Option(help="Pin this backend.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say which backend would serve a call, and why not the others."""
    kind, layout, kv_heads, value_dim = (
        cli.dtype_named(dtype),
        cli.layout_named(layout),
        kv_heads or heads,
        value_dim or head_dim,
    )
    cli.check_attention(heads, kv_heads, dropout)
    if block_size not in checks.BLOCK_SIZES:
        raise ValueError(f"block size is {block_size}; it takes {errors.one_of(checks.BLOCK_SIZES)}")
    if matrix and gpu is not None:
        raise ValueError(f"gpu is {gpu!r}; --matrix covers every known GPU and takes none")
    assumed = None if assume is None else libraries.versions_of(discovery.registry().libraries, assume)
    names = [devices.arch_name(each) for each in gpus.ARCHITECTURES] if matrix else [] if gpu is None else [gpu]
    targets = [devices.describe(name) for name in names]
    targets = targets or [replace(devices.query(devices.default_device()), described=assumed is not None)]
    pinned, source = (settings.pinned_backend(), "ATTN_BACKEND") if backend is None else (backend, "backend")

    flags = {"gqa": heads != kv_heads, "causal": causal, "value_dim": value_dim != head_dim}
    flags |= {"sequences": layout != "dense", "dropout": dropout > 0}
    used = {*(name for name, is_used in flags.items() if is_used), *(feature or ())}
    every_op = [
        name for name, each in discovery.registry().ops.items() if each.differentiable or each.backward or not training
    ]
    if op is not None and training and discovery.registry().op(op).name not in every_op:
        raise ValueError(f"op is {op!r}, which has no gradients; with --training it takes {errors.one_of(every_op)}")
    ops = [
        discovery.registry().op(name)
        for name in ([op] if op else ["attention"] if as_json or matrix or used else every_op)
    ]
    if unknown := sorted(used - set(ops[0].features)):
        raise ValueError(f"feature is {unknown[0]!r}; {ops[0].name} takes {errors.one_of(ops[0].features)}")
    if unset := [name for name in feature or () if name in flags and not flags[name] and name != "causal"]:
        raise ValueError(f"feature is {unset[0]!r}; that is set by --kv-heads, --value-dim, --layout or --dropout")

    sizes = {"head_dim": head_dim, "block_size": block_size, "d_qk": d_qk}
    lengths = sizes_of(batch, heads, kv_heads, queries, keys or queries)
    if training and not as_json:
        ops += [discovery.registry().op(each.backward) for each in ops if each.backward]
    for each in ops:
        dims = tuple((dim, sizes.get(dim, typical)) for dim, typical in each.dims.items())
        features = tuple(name for name in each.features if name in used)
        details = Details(*lengths, value_dim, dropout, layout) if each.name == "attention" else None
        calls = [
            declarations.Call(each.name, device, kind, dims, features, training and each.differentiable, details)
            for device in targets
        ]
        answers = [resolution.explain_call(call, pinned, source, assumed=assumed, thorough=True) for call in calls]
        if as_json:
            by_gpu = {answer.call.device.arch: _as_json(answer) for answer in answers}
            cli.say(json.dumps(by_gpu if matrix else _as_json(answers[0]), indent=2))
        elif matrix:
            _show_matrix(answers)
        else:
            cli.say(f"{answers[0]}\n")
