"""The portable backend. Triton is imported at the first launch."""

import torch
from torch import Tensor

from attn_sparse_mla_v4.backends import schedule
from attn_sparse_mla_v4.backends.triton_kernels import tuning
from attn_sparse_mla_v4.stages.logits.keys import keys_of_request
from attn_sparse_mla_v4.stages.registration import stage_op

_KEYS = 64  # of a tile


@stage_op("triton_logits", writes=("out",))
def forward(
    q: Tensor, q_scales: Tensor | None, codes: Tensor, scales: Tensor, block_table: Tensor | None, weights: Tensor,
    row_starts: Tensor | None, row_ends: Tensor | None, out: Tensor, relative: bool, max_sms: int,
) -> None:  # fmt: skip
    from attn_sparse_mla_v4.backends.triton_kernels.logits import score_keys

    keys, resident = keys_of_request(codes, block_table), 4 * schedule.multiprocessors(q.device)
    splits = min(-(-resident // len(out)), -(-keys // _KEYS))
    score_keys[(min(len(out) * splits, max_sms or 2**31 - 1),)](
        q.view(torch.uint8), q_scales, weights, row_starts, row_ends, codes.view(torch.uint8), *codes.stride()[:2],
        scales, scales.stride(0), *codes.shape[:2], block_table, 0 if block_table is None else block_table.stride(0),
        out, out.stride(0), *out.shape, q.shape[1], keys, splits, int(relative),
        HEADS=q.shape[2], KEYS=_KEYS, HAS_FP8=tuning.capability(q.device) >= (8, 9), num_warps=8, num_stages=1,
    )  # fmt: skip
