"""The kernel of csrc/stages_sm90/logits.cu."""

import functools

from torch import Tensor

from attn_sparse_mla_v4.backends import schedule
from attn_sparse_mla_v4.stages.logits.keys import keys_of_request
from attn_sparse_mla_v4.stages.registration import call_image, stage_op

_TILE_KEYS, _START_TILES = 64, 3  # an item's start costs as much as so many tiles


@functools.lru_cache(maxsize=4096)
def _cut(requests: int, tokens: int, keys: int, sms: int, is_bounded: bool) -> tuple[int, int, int]:
    """The queries of an item, the splits of its keys, and the blocks to launch."""
    block = tokens if tokens <= 2 else 8
    # Four of the small blocks share an SM, but a bounded launch could not keep them together.
    resident = sms if block == 8 or is_bounded else 4 * sms
    items, tiles = requests * -(-tokens // block), -(-keys // _TILE_KEYS)
    choices = {min(tiles, max(1, rounds * resident // items)) for rounds in range(1, 9)}
    splits = min(sorted(choices), key=lambda n: -(-items * n // resident) * (-(-tiles // n) + _START_TILES))
    return block, splits, min(items * splits, resident)


@stage_op("sm90_logits", writes=("out",), aligned=("q", "codes"))
def forward(
    q: Tensor, q_scales: Tensor | None, codes: Tensor, scales: Tensor, block_table: Tensor | None, weights: Tensor,
    row_starts: Tensor | None, row_ends: Tensor | None, out: Tensor, relative: bool, max_sms: int,
) -> None:  # fmt: skip
    keys, sms = keys_of_request(codes, block_table), schedule.multiprocessors(q.device)
    call_image(
        "logits", q, q_scales, codes, scales, block_table, weights, row_starts, row_ends, out, relative,
        *_cut(q.shape[0], q.shape[1], keys, min(sms, max_sms or sms), 0 < max_sms < sms),
    )  # fmt: skip
