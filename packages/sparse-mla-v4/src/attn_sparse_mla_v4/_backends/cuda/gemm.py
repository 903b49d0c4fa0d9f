"""The kernels of csrc/gemm."""

import functools
from typing import Any

import torch

from attn_core.plugin import custom_op
from attn_sparse_mla_v4._backends import schedule
from attn_sparse_mla_v4._backends.cuda import rows
from attn_sparse_mla_v4._backends.cuda.image import call_image
from attn_sparse_mla_v4._ops import quantized
from attn_sparse_mla_v4._ops.gemm.args import FrontendArgs, LinearArgs, RootArgs, Stem
from attn_sparse_mla_v4._ops.gemm.stages import MOST_FOR_ROOT, Stages

LARGE = 0
# For each tile of csrc/gemm/common/linear.cu: its rows and columns, and the microseconds of its step on an H100.
_TILES = {LARGE: (256, 128, 0.8), 128: (64, 128, 0.35), 64: (64, 64, 0.25), 16: (64, 16, 0.15)}
_PHASES = 4


@functools.lru_cache(maxsize=4096)
def best_tile(tokens: int, groups: int, columns: int, is_by_row: bool, sms: int) -> int:
    def time(tile: int) -> float:
        height, width, step = _TILES[tile]
        return -(-groups * -(-tokens // height) * -(-columns // width) // sms) * step

    return min((LARGE, 64) if is_by_row else _TILES, key=time)


@custom_op("attn_sparse_mla_v4::cuda_fp8_linear")
def fp8_linear(args: LinearArgs) -> None:
    x, x_scales, weight, weight_scales, out, q_ready, rows_per_flag, max_sms = args
    if weight.dtype in quantized.NIBBLES:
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
        "linear",
        x,
        x_scales,
        weight,
        weight_scales,
        out,
        q_ready,
        counters,
        rows_per_flag,
        tile,
        band,
        sms,
        sms < available,
    )


_STAGES = Stages(rows.quantize, fp8_linear, rows.insert_rows, rows.compress, rows.save_state)


@custom_op("attn_sparse_mla_v4::cuda_frontend")
def frontend(args: FrontendArgs) -> None:
    """One kernel was no faster than the stages, for any number of tokens."""
    _STAGES.frontend(args)


def _launched(stem: Stem, *rest: Any) -> bool:
    """Whether ROOT's kernel could start. It needs all SMs at once."""
    (x, stacked), counters = stem.workspace(), stem.x.new_empty(_PHASES, dtype=torch.int32)
    sms = schedule.multiprocessors(stem.x.device)
    return bool(call_image("root", *stem[:-1], x.values, x.scales, stacked, counters, stem.eps, sms, *rest))


@custom_op("attn_sparse_mla_v4::cuda_root_fusion")
def root_fusion(args: RootArgs) -> None:
    if len(args.stem.x) > MOST_FOR_ROOT or not _launched(*args):
        _STAGES.root_fusion(args)
