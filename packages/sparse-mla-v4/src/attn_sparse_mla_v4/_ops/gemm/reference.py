"""The GEMM and both fusions in fp32."""

from torch import Tensor

from attn_core.plugin import custom_op
from attn_sparse_mla_v4._ops import quantized
from attn_sparse_mla_v4._ops.cache.reference import insert_rows
from attn_sparse_mla_v4._ops.compress.reference import compress, save_state
from attn_sparse_mla_v4._ops.gemm.args import FrontendArgs, LinearArgs, RootArgs
from attn_sparse_mla_v4._ops.gemm.stages import Stages
from attn_sparse_mla_v4._ops.quantize.reference import quantize

_COLUMNS = 32 * quantized.BLOCK  # of the weight, that are widened at once


def _gemm(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, out: Tensor) -> None:
    rows, columns = quantized.widened(x, x_scales).reshape(len(x), -1, x.shape[-1]), out.shape[-1]
    per_scale = len(weight) // len(weight_scales)
    for group, target in enumerate(out.unbind(1) if out.ndim == 3 else [out]):
        for first in range(0, columns, _COLUMNS):
            start, stop = group * columns + first, group * columns + min(first + _COLUMNS, columns)
            wide = quantized.widened(weight[start:stop], weight_scales[start // per_scale : stop // per_scale])
            target[:, first : first + _COLUMNS] = rows[:, group] @ wide.T


@custom_op("attn_sparse_mla_v4::reference_fp8_linear", any_address=True)
def fp8_linear(args: LinearArgs) -> None:
    _gemm(args.x, args.x_scales, args.weight, args.weight_scales, args.out)
    if args.q_ready is not None:
        args.q_ready[: -(-len(args.x) // args.rows_per_flag)] = 1


_STAGES = Stages(quantize, fp8_linear, insert_rows, compress, save_state)


@custom_op("attn_sparse_mla_v4::reference_frontend", any_address=True)
def frontend(args: FrontendArgs) -> None:
    _STAGES.frontend(args)


@custom_op("attn_sparse_mla_v4::reference_root_fusion", any_address=True)
def root_fusion(args: RootArgs) -> None:
    _STAGES.root_fusion(args)
