"""The logits in fp32, a few queries and keys at a time. It never waits for the device."""

import torch
from torch import Tensor

from attn_core.plugin import custom_op
from attn_sparse_mla_v4._codecs import from_mxfp4
from attn_sparse_mla_v4._ops.index_logits.args import LogitsArgs
from attn_sparse_mla_v4._ops.index_logits.keys import keys_of_request

_QUERIES, _KEYS = 32, 4096


def _from_mxfp4(codes: Tensor, words: Tensor) -> Tensor:
    return from_mxfp4(codes.view(torch.uint8), words[..., None].view(torch.uint8)).float()


def _keys(codes: Tensor, scales: Tensor, pages: Tensor | None, key: Tensor) -> tuple[Tensor, Tensor]:
    page, row = (key * 0 if pages is None else pages[key // codes.shape[1]].long()), key % codes.shape[1]
    exists = (page >= 0) & (page < len(codes))
    chosen, factors = codes.view(torch.uint8)[page * exists, row], scales[page * exists, row]
    if scales.dtype == torch.int32:
        return _from_mxfp4(chosen, factors).where(exists[:, None], 0), exists.float()
    return chosen.view(codes.dtype).float().where(exists[:, None], 0), factors.where(exists, 0)


@custom_op("attn_sparse_mla_v4::reference_logits", any_address=True)
def forward(args: LogitsArgs) -> None:
    (q, q_scales, codes, scales, block_table, weights, row_starts, row_ends), out, relative, _ = args
    count, tokens = keys_of_request(codes, block_table), q.shape[1]
    key, column = torch.arange(count, device=q.device), torch.arange(min(count, out.shape[1]), device=q.device)
    starts = (key.new_zeros(len(out)) if row_starts is None else row_starts).clamp(0, count)[:, None]
    ends = (key.new_full((len(out),), count) if row_ends is None else row_ends).clamp(0, count)[:, None]
    for request in range(len(q)):
        keys, factors = _keys(codes, scales, None if block_table is None else block_table[request], key)
        for first in range(0, tokens, _QUERIES):
            queries = q[request, first : first + _QUERIES]
            rows = slice(request * tokens + first, request * tokens + first + len(queries))
            queries = queries.float() if q_scales is None else _from_mxfp4(queries, q_scales[rows])
            with torch.autocast(q.device.type, enabled=False):
                parts = [((queries @ part.T).relu_() * weights[rows, :, None]).sum(1) for part in keys.split(_KEYS)]
            source = column + starts[rows] * relative
            logits = (torch.cat(parts, dim=1) * factors).gather(1, source.clamp(max=count - 1))
            target = out[rows, : len(column)]
            target.copy_(logits.where((source >= starts[rows]) & (source < ends[rows]), target))
