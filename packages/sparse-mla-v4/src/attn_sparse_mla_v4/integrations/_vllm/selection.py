"""The indexer's logits and top-k for one step of vLLM, straight from its paged keys."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring

from attn_sparse_mla_v4 import IndexKeys, select_entries
from attn_sparse_mla_v4._ops.select_entries import MAX_WORKSPACE

PLAIN = {
    "skip_k_cache_insert": True,
    "use_pcp": False,
    "dcp_world_size": 1,
    "use_fp4_cache": False,
    "candidate_blocks": None,
    "topk_backend": "auto",
    "logits_dtype": torch.float32,
}
"""The indexer's settings under which we select. With any other the engine does."""


def _prefill(chunk: Any, cache: Tensor, q: Tensor, weights: Tensor, out: Tensor) -> None:
    """The pages of the chunk's requests are taken as one long request, in which each query has a range."""
    page_size, starts, ends = cache.shape[1], None, chunk.cu_seqlen_ke
    table = chunk.block_table[:, : -(-chunk.max_seqlen_k // page_size)]
    if len(table) > 1:
        requests = torch.searchsorted(chunk.cu_seq_lens[1:-1], chunk.cu_seqlen_ks, right=True, out_int32=True)
        starts = requests * (table.shape[1] * page_size)
        ends = starts + ends - chunk.cu_seqlen_ks
    select_entries(
        q[None],
        IndexKeys.from_cache(cache, table.reshape(1, -1)),
        weights[None],
        out.shape[1],
        row_starts=None if starts is None else starts[None],
        row_ends=ends[None],
        max_keys=chunk.max_seqlen_k,
        ordered=envs.VLLM_BATCH_INVARIANT,
        out=out,
    )


def _decode(step: Any, cache: Tensor, q: Tensor, weights: Tensor, out: Tensor) -> None:
    counts, table = step.decode_lens, step.block_table[: len(step.decode_lens)]
    ends = step.seq_lens[: len(counts)]
    if step.requires_padding or len(q) % len(counts):  # then each token is taken as a request
        requests = torch.repeat_interleave(counts, output_size=len(q))
        places = torch.arange(len(q), device=q.device) - (counts.cumsum(0) - counts)[requests]
        table, ends = table[requests], ends[requests, places.clamp(max=ends.shape[1] - 1), None]
    select_entries(
        q.unflatten(0, ends.shape),
        IndexKeys.from_cache(cache, table),
        weights.unflatten(0, ends.shape),
        out.shape[1],
        row_ends=ends,
        ordered=envs.VLLM_BATCH_INVARIANT,
        out=out,
    )


def select(
    prefix: str, cache: Tensor, q: Tensor, weights: Tensor, out: Tensor, *, is_cleared: bool, dense_layer: str
) -> None:
    """Writes each token's positions to its row of `out`. `dense_layer` may attend without them."""
    context = get_forward_context()
    if not isinstance(context.attn_metadata, dict):  # the run by which the engine measures memory
        q.new_empty(MAX_WORKSPACE, dtype=torch.uint8)
        return
    step, cache = context.attn_metadata[prefix], cache.unsqueeze(-2)
    if dense_layer and should_skip_indexer_scoring(
        context.attn_metadata.get(dense_layer), context.cudagraph_runtime_mode
    ):
        return

    if step.prefill is not None:
        if not is_cleared:  # a request without keys is in no chunk
            out[: len(q)] = -1
        # Where the ranks share out the queries, the chunks count only this rank's.
        mine = step.prefill.shardq_gather_indices
        some_q, some_weights = (q, weights) if mine is None or len(mine) == len(q) else (q[mine], weights[mine])
        for chunk in step.prefill.chunks:
            rows = slice(chunk.token_start, chunk.token_end)
            _prefill(chunk, cache, some_q[rows], some_weights[rows], out[rows])
    if tokens := step.num_decode_tokens:
        _decode(step.decode, cache, q[:tokens], weights[:tokens], out[:tokens])
