"""The GEMM and both fusions in fp32."""

from torch import Tensor

from attn_core.plugin import custom_op
from attn_sparse_mla_v4._ops import quantized, transform
from attn_sparse_mla_v4._ops.compress.args import CompressArgs, Memory, SaveArgs
from attn_sparse_mla_v4._ops.compress.reference import write_entries, write_state
from attn_sparse_mla_v4._ops.gemm.args import FrontendArgs, LinearArgs, RootArgs, Stem
from attn_sparse_mla_v4._ops.quantize.args import QuantizeArgs
from attn_sparse_mla_v4._ops.quantize.reference import write_codes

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


def _stem(stem: Stem, unquantized: Tensor | None) -> None:
    x, stacked = stem.workspace()
    write_codes(QuantizeArgs(stem.x, None, None, None, x.values, x.scales, None, 0))
    _gemm(x.values, x.scales, stem.weight, stem.weight_scales, stacked)
    latent, keys = stacked.split([len(stem.q_gain), len(stem.kv_gain)], dim=1)
    write_codes(QuantizeArgs(latent, stem.q_gain, None, None, stem.latent, stem.latent_scales, unquantized, stem.eps))
    stem.keys.copy_(transform.transformed(keys, stem.kv_gain, stem.eps, stem.positions, stem.cos_sin, False))


@custom_op("attn_sparse_mla_v4::reference_frontend", any_address=True)
def frontend(args: FrontendArgs) -> None:
    _stem(args.stem, None)
    _gemm(args.stem.latent, args.stem.latent_scales, args.wq_b, args.wq_b_scales, args.q)


@custom_op("attn_sparse_mla_v4::reference_root_fusion", any_address=True)
def root_fusion(args: RootArgs) -> None:
    _stem(stem := args.stem, args.unquantized)
    args.index_rows.copy_(args.unrounded_rows.copy_(stem.x.float() @ args.index_weight.float().T))
    values, gates = args.unrounded_rows[:, : 2 * args.ape.shape[1]].chunk(2, dim=1)
    memory = Memory(args.state, args.ape, args.gain, args.block_table, args.cache)
    write_entries(
        CompressArgs(
            memory,
            values,
            gates,
            stem.positions,
            args.sequences,
            args.entry_slots,
            stem.cos_sin,
            args.index_eps,
            args.hadamard,
        )
    )
    write_state(SaveArgs(args.state, args.ape, values, gates, stem.positions, args.state_slots, len(args.gain)))
