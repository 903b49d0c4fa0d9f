"""The kernels of csrc/index_logits."""

from typing import NamedTuple

from attn_core.plugin import custom_op
from attn_sparse_mla_v4._backends import schedule
from attn_sparse_mla_v4._backends.cuda.image import call_image
from attn_sparse_mla_v4._ops.index_logits.args import LogitsArgs


class _Kernel(NamedTuple):
    tile_keys: int
    large_columns: int
    """The heads of all queries of a large block. A small one has 64 or 128."""
    small_ctas: int
    """That share an SM."""
    large_ctas: int = 1


def _launch(args: LogitsArgs, kernel: _Kernel) -> None:
    (requests, tokens, heads, _), available = args.operands.q.shape, schedule.multiprocessors(args.out.device)
    sms, columns = min(available, args.max_sms or available), tokens * heads
    columns = kernel.large_columns if columns > 128 else 128 if columns > 64 else 64
    # A bounded launch could not keep several CTAs together.
    resident = sms * (1 if sms < available else kernel.large_ctas if columns > 128 else kernel.small_ctas)
    tiles = requests * -(-tokens * heads // columns) * -(-args.operands.keys // kernel.tile_keys)
    call_image("logits", *args.operands, args.out, args.relative, columns, min(tiles, resident), sms < available)


@custom_op("attn_sparse_mla_v4::sm80_logits")
def sm80(args: LogitsArgs) -> None:
    _launch(args, _Kernel(tile_keys=64, large_columns=256, small_ctas=2, large_ctas=2))


@custom_op("attn_sparse_mla_v4::sm90_logits")
def sm90(args: LogitsArgs) -> None:
    _launch(args, _Kernel(tile_keys=64, large_columns=512, small_ctas=4))


@custom_op("attn_sparse_mla_v4::sm100_logits")
def sm100(args: LogitsArgs) -> None:
    _launch(args, _Kernel(tile_keys=128, large_columns=384, small_ctas=2))
