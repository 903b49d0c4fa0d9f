"""The portable backend. Triton is imported at the first launch."""

import torch

from attn_core.plugin import custom_op
from attn_sparse_mla_v4._backends import schedule
from attn_sparse_mla_v4._backends.triton import tuning
from attn_sparse_mla_v4._ops.index_logits.args import LogitsArgs
from attn_sparse_mla_v4._ops.index_logits.keys import keys_of_request

_KEYS = 64  # of a tile


@custom_op("attn_sparse_mla_v4::triton_logits", any_address=True)
def forward(args: LogitsArgs) -> None:
    from attn_sparse_mla_v4._backends.triton.kernels.logits import score_keys

    (q, q_scales, codes, scales, block_table, weights, row_starts, row_ends), out, relative, max_sms = args
    keys, resident = keys_of_request(codes, block_table), 4 * schedule.multiprocessors(q.device)
    splits = min(-(-resident // len(out)), -(-keys // _KEYS))
    score_keys[(min(len(out) * splits, max_sms or 2**31 - 1),)](
        q.view(torch.uint8),
        q_scales,
        weights,
        row_starts,
        row_ends,
        codes.view(torch.uint8),
        *codes.stride()[:2],
        scales,
        scales.stride(0),
        *codes.shape[:2],
        block_table,
        0 if block_table is None else block_table.stride(0),
        out,
        out.stride(0),
        *out.shape,
        q.shape[1],
        keys,
        splits,
        int(relative),
        HEADS=q.shape[2],
        KEYS=_KEYS,
        HAS_FP8=tuning.capability(q.device) >= (8, 9),
        num_warps=8,
        num_stages=1,
    )
