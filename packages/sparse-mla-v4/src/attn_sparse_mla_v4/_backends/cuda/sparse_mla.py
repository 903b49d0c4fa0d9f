"""The kernels of csrc/sparse_mla."""

import torch

from attn_core import SparseMlaArgs
from attn_core.plugin import custom_op, load_image
from attn_sparse_mla_v4._backends.schedule import Tiling, schedule

# One team of four warps, two of them, and two wide ones.
SM80_TILINGS = Tiling(16, 32, 1.9), Tiling(32, 32, 2.0), Tiling(64, 32, 2.2)
# The narrow kernel, and the wide one.
SM90_TILINGS = Tiling(16, 32, 0.85, resident=2), Tiling(32, 32, 1.03), Tiling(64, 32, 1.03)
# One CTA, and a pair. The times are modelled.
SM100_TILINGS = Tiling(64, 64, 1.7), Tiling(128, 64, 0.85, blocks=2)


def _attend(call: SparseMlaArgs, tilings: tuple[Tiling, ...]) -> None:
    load_image("attn_sparse_mla_v4", call.q.device).attend(
        call.q,
        call.cache,
        call.indices,
        call.lengths,
        call.extra_cache,
        call.extra_indices,
        call.extra_lengths,
        call.sink,
        call.q_positions,
        call.q_cos_sin,
        call.o_positions,
        call.o_cos_sin,
        call.q_ready,
        call.out,
        call.lse,
        call.max_logits,
        None if call.o_values is None else call.o_values.view(torch.uint8),
        call.o_scales,
        call.o_ready,
        call.status,
        call.scale,
        call.q_eps,
        call.timeout,
        call.rows_per_flag,
        call.ready_rows,
        call.layout,
        call.extra_layout,
        call.q_norm,
        call.o_block,
        *schedule(call, tilings),
    )


@custom_op("attn_sparse_mla_v4::sm80_forward")
def sm80(call: SparseMlaArgs) -> None:
    _attend(call, SM80_TILINGS)


@custom_op("attn_sparse_mla_v4::sm90_forward")
def sm90(call: SparseMlaArgs) -> None:
    _attend(call, SM90_TILINGS)


@custom_op("attn_sparse_mla_v4::sm100_forward")
def sm100(call: SparseMlaArgs) -> None:
    _attend(call, SM100_TILINGS[:1] if call.max_sms == 1 else SM100_TILINGS)
