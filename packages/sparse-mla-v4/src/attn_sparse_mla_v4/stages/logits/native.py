"""The kernels of csrc/stages_sm90/logits.cu and csrc/stages_sm100/logits.cu."""

import functools
from typing import NamedTuple

from torch import Tensor

from attn_sparse_mla_v4.backends import schedule
from attn_sparse_mla_v4.stages.logits.keys import keys_of_request
from attn_sparse_mla_v4.stages.registration import Launcher, call_image, stage_op

_START_TILES = 3  # an item's start costs as much as so many tiles


class _Kernel(NamedTuple):
    tile_keys: int
    large_block: int
    """Its queries. A small block has one or two."""
    small_blocks: int
    """That share an SM."""


@functools.lru_cache(maxsize=4096)
def _cut(kernel: _Kernel, requests: int, tokens: int, keys: int, sms: int, is_bounded: bool) -> tuple[int, int, int]:
    """The queries of an item, the splits of its keys, and the blocks to launch."""
    block = tokens if tokens <= 2 else kernel.large_block
    # A bounded launch could not keep the small blocks together.
    resident = sms if tokens > 2 or is_bounded else kernel.small_blocks * sms
    items, tiles = requests * -(-tokens // block), -(-keys // kernel.tile_keys)
    choices = {min(tiles, max(1, rounds * resident // items)) for rounds in range(1, 9)}
    splits = min(sorted(choices), key=lambda n: -(-items * n // resident) * (-(-tiles // n) + _START_TILES))
    return block, splits, min(items * splits, resident)


def _launcher(name: str, kernel: _Kernel) -> Launcher:
    @stage_op(name, writes=("out",), aligned=("q", "codes"))
    def forward(
        q: Tensor, q_scales: Tensor | None, codes: Tensor, scales: Tensor, block_table: Tensor | None, weights: Tensor,
        row_starts: Tensor | None, row_ends: Tensor | None, out: Tensor, relative: bool, max_sms: int,
    ) -> None:  # fmt: skip
        keys, sms = keys_of_request(codes, block_table), schedule.multiprocessors(q.device)
        call_image(
            "logits", q, q_scales, codes, scales, block_table, weights, row_starts, row_ends, out, relative,
            *_cut(kernel, q.shape[0], q.shape[1], keys, min(sms, max_sms or sms), 0 < max_sms < sms),
        )  # fmt: skip

    return forward


sm90 = _launcher("sm90_logits", _Kernel(tile_keys=64, large_block=8, small_blocks=4))
sm100 = _launcher("sm100_logits", _Kernel(tile_keys=128, large_block=6, small_blocks=2))
