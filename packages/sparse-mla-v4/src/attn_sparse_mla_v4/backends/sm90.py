"""The Hopper kernels (csrc/sm90)."""

import torch

from attn_core._ops.sparse_mla.call import MlaCall, mla_op
from attn_core.plugin import load_image
from attn_sparse_mla_v4.backends.schedule import Tiling, schedule

# The narrow kernel, and the wide one.
TILINGS = Tiling(16, 32, 0.85, resident=2), Tiling(32, 32, 1.03), Tiling(64, 32, 1.03)


@mla_op("attn_sparse_mla_v4::sm90_forward")
def forward(call: MlaCall) -> None:
    load_image("attn_sparse_mla_v4", call.q.device).attend(
        call.q, call.cache, call.indices, call.lengths, call.extra_cache, call.extra_indices, call.extra_lengths,
        call.sink, call.q_positions, call.q_cos_sin, call.o_positions, call.o_cos_sin, call.q_ready,
        call.out, call.lse, call.max_logits, None if call.o_values is None else call.o_values.view(torch.uint8),
        call.o_scales, call.o_ready, call.status,
        call.scale, call.q_eps, call.timeout, call.rows_per_flag, call.ready_rows,
        *schedule(call, TILINGS),
    )  # fmt: skip
