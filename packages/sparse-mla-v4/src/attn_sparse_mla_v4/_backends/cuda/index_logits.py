"""The kernels of csrc/index_logits."""

import functools
from typing import NamedTuple

from attn_core.plugin import custom_op
from attn_sparse_mla_v4._backends import schedule
from attn_sparse_mla_v4._backends.cuda.image import call_image
from attn_sparse_mla_v4._ops.index_logits.args import LogitsArgs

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


def _launch(args: LogitsArgs, kernel: _Kernel) -> None:
    (requests, tokens, *_), sms = args.operands.q.shape, schedule.multiprocessors(args.out.device)
    cut = _cut(kernel, requests, tokens, args.operands.keys, min(sms, args.max_sms or sms), 0 < args.max_sms < sms)
    call_image("logits", *args.operands, args.out, args.relative, *cut)


@custom_op("attn_sparse_mla_v4::sm90_logits")
def sm90(args: LogitsArgs) -> None:
    _launch(args, _Kernel(tile_keys=64, large_block=8, small_blocks=4))


@custom_op("attn_sparse_mla_v4::sm100_logits")
def sm100(args: LogitsArgs) -> None:
    _launch(args, _Kernel(tile_keys=128, large_block=6, small_blocks=2))
