"""`fp8_linear`, and the two fusions around it: `frontend` and `root_fusion`."""

from typing import Any

import torch
from torch import Tensor

from attn_core import Signals
from attn_core.plugin import checks
from attn_sparse_mla_v4._ops import checker, quantized
from attn_sparse_mla_v4._ops.compress.args import Compressor, checked_memory
from attn_sparse_mla_v4._ops.gemm.args import FrontendArgs, LinearArgs, RootArgs, checked_stem
from attn_sparse_mla_v4._ops.quantized import BLOCK, FP8, Quantized


def fp8_linear(
    x: Quantized,
    weight: Quantized,
    *,
    out: Tensor | None = None,
    signals: Signals | None = None,
    max_sms: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """x times the transposed weight, summed in fp32.

    Args:
        x: [T, K], by row. Or [T, G, K], whose group g takes the rows g N to (g + 1) N of the weight.
        weight: [G N, K] in any of the three forms. N is a multiple of 128.
        out: Is written and returned.
        signals: Flag i of its `q_ready` is raised once the i-th `rows_per_flag` rows are stored. The rest is unused.
        max_sms: At most so many SMs do the GEMM.
        backend: Pins a backend by name.

    Returns:
        `out`, or bf16 [T, N] or [T, G, N].
    """
    checks.check_type("x", x, Quantized)
    checked = checker.Arguments("x.values", x.values, (FP8,))
    *lead, channels = checked.rows("x.values", x.values, FP8, ("T", "K"), ("T", "G", "K")).shape
    quantized.check_channels("x.values", x.values)
    checked.tensor("x.scales", x.scales, torch.int32, (*lead, quantized.words_of(channels)))
    quantized.check_weight(checked, "weight", weight, channels, any_form=True)
    groups, total = lead[1] if len(lead) == 2 else 1, len(weight.values)
    if not groups or total % (groups * BLOCK):
        raise ValueError(f"weight.values has {total} rows; it takes a multiple of {BLOCK} for each of {groups} groups")
    out = checked.out("out", out, checks.FLOATS, (*lead, total // groups))
    signals = Signals() if signals is None else signals
    checks.check_type("signals", signals, Signals)
    checks.check_count("signals.rows_per_flag", signals.rows_per_flag, 1)
    if (flags := signals.q_ready) is not None:
        checks.check_flags("signals.q_ready", flags, -(-lead[0] // signals.rows_per_flag), out.device)
    checker.run(
        LinearArgs(
            x.values,
            x.scales,
            weight.values,
            weight.scales,
            out,
            None if flags is None else flags.view(-1),
            int(signals.rows_per_flag),
            checks.checked_max_sms(max_sms),
        ),
        backend,
        lead[0],
    )
    return out


def frontend(
    x: Tensor,
    stacked: Quantized,
    wq_b: Quantized,
    *,
    q_gain: Tensor,
    kv_gain: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    eps: float = 1e-6,
    out: tuple[Quantized, Tensor, Tensor] | None = None,
    backend: str | None = None,
) -> tuple[Quantized, Tensor, Tensor]:
    """From a layer's input to its keys and raw queries.

    Args:
        x: [T, D].
        stacked: wq_a on top of wkv, [Rq + d, D], by block.
        wq_b: [H d, Rq], by block.
        q_gain: fp32 [Rq], of the latent's norm.
        kv_gain: fp32 [d], of the key's norm.
        positions: int64 [T].
        cos_sin: fp32 [positions, R].
        eps: Of both norms.
        out: Buffers like the result.
        backend: Pins a backend by name.

    Returns:
        The normalised latent [T, Rq], the normalised and rotated keys [T, d], and the raw queries [T, H d].
    """
    buffers: tuple[Any, ...] = checker.parts_of("out", out, 3)
    checked, first = checked_stem(x, stacked, q_gain, kv_gain, positions, cos_sin, eps, *buffers[:2])
    quantized.check_weight(checked, "wq_b", wq_b, len(q_gain))
    q = checked.out("out[2]", buffers[2], x.dtype, (len(x), len(wq_b.values)))
    checker.run(FrontendArgs(first, wq_b.values, wq_b.scales, q), backend, len(x))
    return Quantized(first.latent, first.latent_scales), first.keys, q


def root_fusion(
    x: Tensor,
    stacked: Quantized,
    index_weight: Tensor,
    compressor: Compressor,
    *,
    q_gain: Tensor,
    kv_gain: Tensor,
    positions: Tensor,
    sequences: Tensor,
    entry_slots: Tensor,
    state_slots: Tensor,
    cos_sin: Tensor,
    eps: float = 1e-6,
    out: tuple[Quantized, Tensor, Tensor, Tensor] | None = None,
    backend: str | None = None,
) -> tuple[Quantized, Tensor, Tensor, Tensor]:
    """`frontend` without wq_b, beside the indexer's projections, `compress` and `save_state`.

    Up to 128 tokens take one launch, which has the whole GPU.

    The arguments that are not listed are those of `frontend` and `compress`.

    Args:
        index_weight: In x's dtype, [2 c n + Hi, D]: the indexer's compressor's wkv and wgate, and then weights_proj.
            Hi is a multiple of 8.
        compressor: The indexer's. Its cache and state are written.
        entry_slots: The `slots` of `compress`.
        state_slots: The `slots` of `save_state`.

    Returns:
        The normalised latent, the normalised and rotated keys, the latent before quantising, and x times
        `index_weight`, whose last Hi columns are the raw weights of `index_queries`. That output has x's dtype, unless
        `out[3]` is fp32. The compressor takes it unrounded in either case.
    """
    buffers: tuple[Any, ...] = checker.parts_of("out", out, 4)
    checked, first = checked_stem(x, stacked, q_gain, kv_gain, positions, cos_sin, eps, *buffers[:2])
    memory = checked_memory(compressor, "x", x)
    checked.rotation(positions, cos_sin, len(x), len(memory.gain))
    columns, least = len(checked.rows("index_weight", index_weight, x.dtype, ("N", x.shape[1]))), memory.state.shape[2]
    if columns < least or columns % 8:
        raise ValueError(f"index_weight has {columns} rows; it takes a multiple of 8 from {least}")
    named = {"sequences": sequences, "entry_slots": entry_slots, "state_slots": state_slots}
    sequences, entry_slots, state_slots = [
        checked.packed(name, each, checks.INTEGERS, (len(x),)) for name, each in named.items()
    ]
    unquantized = checked.out("out[2]", buffers[2], x.dtype, (len(x), len(q_gain)))
    index_rows = checked.out("out[3]", buffers[3], (x.dtype, torch.float32), (len(x), columns))
    is_rounded = index_rows.dtype != torch.float32
    checker.run(
        RootArgs(
            first,
            unquantized,
            index_weight,
            index_rows if is_rounded else None,
            x.new_empty(len(x), columns, dtype=torch.float32) if is_rounded else index_rows,
            *memory,
            sequences,
            entry_slots,
            state_slots,
            float(compressor.eps),
            compressor.hadamard,
        ),
        backend,
        len(x),
    )
    return Quantized(first.latent, first.latent_scales), first.keys, unquantized, index_rows
