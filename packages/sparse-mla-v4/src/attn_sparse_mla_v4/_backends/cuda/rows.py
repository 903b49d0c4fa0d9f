"""The kernels that work row by row, on any GPU from 8.0. Each takes its record's fields as they are."""

from attn_core.plugin import custom_op
from attn_sparse_mla_v4._backends.cuda.image import call_image
from attn_sparse_mla_v4._ops.cache.args import GatherArgs, GatherKeysArgs, InsertArgs
from attn_sparse_mla_v4._ops.compress.args import CompressArgs, SaveArgs
from attn_sparse_mla_v4._ops.indices.args import CombineArgs, SlotsArgs
from attn_sparse_mla_v4._ops.quantize.args import QuantizeArgs, QueriesArgs


@custom_op("attn_sparse_mla_v4::cuda_quantize")
def quantize(args: QuantizeArgs) -> None:
    call_image("quantize", *args)


@custom_op("attn_sparse_mla_v4::cuda_index_queries")
def index_queries(args: QueriesArgs) -> None:
    call_image("index_queries", *args)


@custom_op("attn_sparse_mla_v4::cuda_insert_rows")
def insert_rows(args: InsertArgs) -> None:
    call_image("insert_rows", *args)


@custom_op("attn_sparse_mla_v4::cuda_gather_rows")
def gather_rows(args: GatherArgs) -> None:
    call_image("gather_rows", *args)


@custom_op("attn_sparse_mla_v4::cuda_gather_index_keys")
def gather_index_keys(args: GatherKeysArgs) -> None:
    call_image("gather_index_keys", *args)


@custom_op("attn_sparse_mla_v4::cuda_compress")
def compress(args: CompressArgs) -> None:
    call_image("compress", *args.memory, *args[1:])


@custom_op("attn_sparse_mla_v4::cuda_save_state")
def save_state(args: SaveArgs) -> None:
    call_image("save_state", *args[:-1])


@custom_op("attn_sparse_mla_v4::cuda_entry_slots")
def entry_slots(args: SlotsArgs) -> None:
    call_image("entry_slots", *args)


@custom_op("attn_sparse_mla_v4::cuda_combine_indices")
def combine_indices(args: CombineArgs) -> None:
    call_image("combine_indices", *args)
