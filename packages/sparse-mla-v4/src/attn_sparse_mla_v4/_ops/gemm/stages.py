"""Both fusions as the stages that they stand for."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attn_sparse_mla_v4._ops.cache.args import InsertArgs
from attn_sparse_mla_v4._ops.compress.args import CompressArgs, Memory, SaveArgs
from attn_sparse_mla_v4._ops.gemm.args import FrontendArgs, LinearArgs, RootArgs, Stem
from attn_sparse_mla_v4._ops.quantize.args import QuantizeArgs

# Tokens for ROOT's kernel. With more, the GEMMs take the time, and the stages have better tiles for them.
MOST_FOR_ROOT = 128


def linear_in_fp32(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`linear` of rows, with a result that is not rounded. In bf16, a compressor's gates would move its FP8 codes."""
    if x.is_cuda and x.dtype == weight.dtype != torch.float32:
        product = torch.mm(x, weight.T, out_dtype=torch.float32, out=out)
    else:
        product = torch.mm(x.float(), weight.float().T, out=out)
    return product if bias is None else product + bias


class Stages(NamedTuple):
    """One backend's launchers."""

    quantize: Callable[[QuantizeArgs], None]
    fp8_linear: Callable[[LinearArgs], None]
    insert_rows: Callable[[InsertArgs], None]
    compress: Callable[[CompressArgs], None]
    save_state: Callable[[SaveArgs], None]

    def _stem(self, stem: Stem, unquantized: Tensor | None) -> None:
        x, stacked = stem.workspace()
        self.quantize(QuantizeArgs(stem.x, None, None, None, x.values, x.scales, None, 0))
        self.fp8_linear(LinearArgs(x.values, x.scales, stem.weight, stem.weight_scales, stacked))
        latent, keys = stacked.split([len(stem.q_gain), len(stem.kv_gain)], dim=1)
        self.insert_rows(
            InsertArgs(stem.keys[:, None], None, keys, stem.kv_gain, stem.positions, stem.cos_sin, stem.eps, False)
        )
        self.quantize(
            QuantizeArgs(latent, stem.q_gain, None, None, stem.latent, stem.latent_scales, unquantized, stem.eps)
        )

    def frontend(self, args: FrontendArgs) -> None:
        self._stem(args.stem, None)
        self.fp8_linear(LinearArgs(args.stem.latent, args.stem.latent_scales, args.wq_b, args.wq_b_scales, args.q))

    def root_fusion(self, args: RootArgs) -> None:
        self._stem(stem := args.stem, args.unquantized)
        rows = linear_in_fp32(stem.x, args.index_weight, out=args.unrounded_rows)
        if args.index_rows is not None:
            args.index_rows.copy_(rows)
        values, gates = rows[:, : 2 * args.ape.shape[1]].chunk(2, dim=1)
        memory = Memory(args.state, args.ape, args.gain, args.block_table, args.cache)
        tokens = stem.positions, args.sequences, args.entry_slots
        self.compress(CompressArgs(memory, values, gates, *tokens, stem.cos_sin, args.index_eps, args.hadamard))
        self.save_state(SaveArgs(args.state, args.ape, values, gates, stem.positions, args.state_slots, len(args.gain)))
