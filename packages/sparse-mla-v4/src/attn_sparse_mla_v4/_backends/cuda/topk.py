"""The kernel of csrc/topk, on any GPU from 8.0."""

import functools

from attn_core.plugin import custom_op
from attn_sparse_mla_v4._backends import schedule
from attn_sparse_mla_v4._backends.cuda.image import call_image
from attn_sparse_mla_v4._ops.topk.args import TopkArgs

_ROUND = 8192  # values that 256 threads load at once


@functools.lru_cache(maxsize=4096)
def best_cut(rows: int, columns: int, sms: int) -> tuple[int, int]:
    """The threads of a CTA, and log2 of the CTAs that share a row."""
    if rows > 2 * sms and columns <= 2 * _ROUND:
        return 256, 0
    ctas = min(sms // rows, columns // _ROUND, 16 if rows <= 4 else 8) if columns > 2 * _ROUND else 1
    return 512, max(ctas.bit_length() - 1, 0)


@custom_op("attn_sparse_mla_v4::cuda_topk")
def learned_topk(args: TopkArgs) -> None:
    call_image("topk", *args, *best_cut(*args.logits.shape, schedule.multiprocessors(args.out.device)))
