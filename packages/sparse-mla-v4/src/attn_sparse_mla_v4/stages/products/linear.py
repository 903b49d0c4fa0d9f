"""One FP8 product."""

import functools

import torch
from torch import Tensor

from attn_core import Signals
from attn_core._ops import checks
from attn_core._ops.sparse_mla import arguments
from attn_sparse_mla_v4.backends import schedule
from attn_sparse_mla_v4.stages import quantized
from attn_sparse_mla_v4.stages.arguments import Arguments
from attn_sparse_mla_v4.stages.quantized import BLOCK, FP8, NIBBLES, Quantized
from attn_sparse_mla_v4.stages.registration import Stage, call_image

_COLUMNS = 32 * BLOCK  # of the weight, that the reference widens at once
LARGE = 0
# For each tile of csrc/products/linear.cu: its rows and columns, and the microseconds of its step on an H100.
_TILES = {LARGE: (256, 128, 0.8), 128: (64, 128, 0.35), 64: (64, 64, 0.25), 16: (64, 16, 0.15)}


def product(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, out: Tensor) -> None:
    rows, columns = quantized.widened(x, x_scales).reshape(len(x), -1, x.shape[-1]), out.shape[-1]
    per_scale = len(weight) // len(weight_scales)
    for group, target in enumerate(out.unbind(1) if out.ndim == 3 else [out]):
        for first in range(0, columns, _COLUMNS):
            start, stop = group * columns + first, group * columns + min(first + _COLUMNS, columns)
            wide = quantized.widened(weight[start:stop], weight_scales[start // per_scale : stop // per_scale])
            target[:, first : first + _COLUMNS] = rows[:, group] @ wide.T


def _reference(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, out: Tensor, q_ready: Tensor | None,
    rows_per_flag: int, max_sms: int,
) -> None:  # fmt: skip
    product(x, x_scales, weight, weight_scales, out)
    if q_ready is not None:
        q_ready[: -(-len(x) // rows_per_flag)] = 1


@functools.lru_cache(maxsize=4096)
def best_tile(rows: int, groups: int, columns: int, is_by_row: bool, sms: int) -> int:
    def time(tile: int) -> float:
        height, width, step = _TILES[tile]
        return -(-groups * -(-rows // height) * -(-columns // width) // sms) * step

    return min((LARGE, 64) if is_by_row else _TILES, key=time)


def _kernel(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, out: Tensor, q_ready: Tensor | None,
    rows_per_flag: int, max_sms: int,
) -> None:  # fmt: skip
    if weight.dtype in NIBBLES:
        wide = quantized.allocate(x, (len(weight), x.shape[-1]))
        call_image("widen", weight, weight_scales, wide.values, wide.scales)
        weight, weight_scales = wide.values, wide.scales
    available, columns = schedule.multiprocessors(x.device), out.shape[-1]
    sms = min(available, max_sms or available)
    if q_ready is None:
        counters, band = None, 8
        tile = best_tile(len(x), len(weight) // columns, columns, weight_scales.dtype == torch.int32, sms)
    else:
        # In a short band rows are ready sooner, but the weight is read more often.
        counters, band, tile = q_ready.new_zeros(-(-len(x) // rows_per_flag)), 2, LARGE
    call_image(
        "linear", x, x_scales, weight, weight_scales, out, q_ready, counters, rows_per_flag, tile, band, sms,
        sms < available,
    )  # fmt: skip


FP8_LINEAR = Stage("fp8_linear", _reference, writes=("out", "q_ready"), aligned=("x", "weight", "out"), kernel=_kernel)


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
        max_sms: At most so many SMs do the product.
        backend: Pins a backend by name.

    Returns:
        `out`, or bf16 [T, N] or [T, G, N].
    """
    quantized.check_type("x", x)
    checked = Arguments("x.values", x.values, (FP8,))
    *lead, channels = checked.rows("x.values", x.values, FP8, ("T", "K"), ("T", "G", "K")).shape
    quantized.check_channels("x.values", x.values)
    checked.tensor("x.scales", x.scales, torch.int32, (*lead, quantized.words_of(channels)))
    quantized.check_weight(checked, "weight", weight, channels, any_form=True)
    groups, total = lead[1] if len(lead) == 2 else 1, len(weight.values)
    if not groups or total % (groups * BLOCK):
        raise ValueError(f"weight.values has {total} rows; it takes a multiple of {BLOCK} for each of {groups} groups")
    out = checked.out("out", out, checks.FLOATS, (*lead, total // groups))
    if max_sms is not None:
        arguments.check_count("max_sms", max_sms, 1)
    signals = Signals() if signals is None else signals
    arguments.check_type("signals", signals, Signals)
    arguments.check_count("signals.rows_per_flag", signals.rows_per_flag, 1)
    if (flags := signals.q_ready) is not None:
        arguments.check_flags("signals.q_ready", flags, -(-lead[0] // signals.rows_per_flag), out.device)
    forward = FP8_LINEAR.resolve(out, backend)
    if lead[0]:
        forward(
            x.values, x.scales, weight.values, weight.scales, out, None if flags is None else flags.view(-1),
            int(signals.rows_per_flag), int(max_sms or 0),
        )  # fmt: skip
    return out
