"""A layer of transformers' DeepSeek-V4 with gradients. All real tokens lie end to end, and nothing is cached."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_core import KVPool, sparse_mla
from attn_sparse_mla_v4._ops.indexer_loss.api import indexer_loss, listed
from attn_sparse_mla_v4._ops.select_entries import select_from_floats
from attn_sparse_mla_v4.integrations._indexer_losses import IndexerLosses


class Tokens(NamedTuple):
    places: Tensor
    """Of the real tokens, among those of all rows."""
    positions: Tensor
    """Of each in its own sequence."""
    group_ends: dict[int, Tensor]
    """By ratio, the tokens that complete an entry."""
    longest: int


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [T, heads, D]."""
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

    return apply_rotary_pos_emb(x, cos, sin)


def _entries(compressor: Any, x: Tensor, tokens: Tokens) -> Tensor:
    """Each pools its group of tokens. With overlap, the first half of the channels goes to the next entry."""
    ratio = compressor.compress_rate
    last = tokens.group_ends[ratio]
    members, positions = last[:, None] + torch.arange(1 - ratio, 1, device=x.device), tokens.positions[last] + 1 - ratio
    values, gates = compressor.kv_proj(x)[members], compressor.gate_proj(x)[members] + compressor.position_bias
    if values.shape[2] > compressor.head_dim:
        (earlier_values, values), (earlier_gates, gates) = values.chunk(2, dim=2), gates.chunk(2, dim=2)
        earlier_gates = earlier_gates.roll(1, 0).masked_fill(positions[:, None, None] == 0, -torch.inf)
        earlier_values = earlier_values.roll(1, 0).masked_fill(positions[:, None, None] == 0, 0)
        values, gates = torch.cat([earlier_values, values], 1), torch.cat([earlier_gates, gates], 1)
    entries = compressor.kv_norm((values * gates.softmax(1, dtype=torch.float32).to(values.dtype)).sum(1)).to(
        values.dtype
    )
    cos, sin = compressor.rotary_emb(entries, position_ids=positions[None], layer_type="compress")
    return _turned(entries[:, None], cos[0], sin[0])[:, 0]


def _ranges(tokens: Tokens, ratio: int) -> tuple[Tensor, Tensor]:
    """The entries that each token sees."""
    ends = ((tokens.positions + 1) % ratio == 0).cumsum(0)
    return (ends - (tokens.positions + 1) // ratio).int(), ends.int()


def _index_operands(
    indexer: Any, x: Tensor, latent: Tensor, tokens: Tokens, rotation: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    q, scorer = _turned(indexer.q_b_proj(latent).unflatten(1, (indexer.num_heads, -1)), *rotation), indexer.scorer
    weights = scorer.weights_proj(x).float() * (scorer.weights_scaling * scorer.softmax_scale)
    return q, _entries(indexer, x, tokens).to(q.dtype), weights


def attend(
    module: Any,
    hidden_states: Tensor,
    tokens: Tokens,
    rotation: tuple[Tensor, Tensor],
    quantize: bool,
    losses: IndexerLosses,
) -> Tensor:
    x, lead = hidden_states.flatten(0, 1)[tokens.places], hidden_states.shape[:2]
    cos, sin = (each.expand(*lead, -1).flatten(0, 1)[tokens.places] for each in rotation)
    latent = module.q_a_norm(module.q_a_proj(x))
    q = module.q_b_proj(latent).unflatten(1, (module.num_heads, -1))
    with torch.autocast(x.device.type, enabled=False):
        q = _turned(torch.nn.functional.rms_norm(q, q.shape[2:], eps=module.q_b_norm.variance_epsilon), cos, sin)
    keys = _turned(module.kv_norm(module.kv_proj(x))[:, None], cos, sin)[:, 0].to(q.dtype)

    ends = torch.arange(1, len(x) + 1, dtype=torch.int32, device=x.device)
    starts = ends - (tokens.positions.int() + 1).clamp(max=module.sliding_window)
    window, older, operands = KVPool(keys, listed(starts, ends, module.sliding_window)), None, None
    if (compressor := module.compressor) is not None:
        starts, ends = _ranges(tokens, compressor.compress_rate)
        most = tokens.longest // compressor.compress_rate
        chosen = listed(starts, ends, most if compressor.indexer is None else 0)
        if compressor.indexer is not None:
            learns = losses.is_wanted(module)
            with torch.set_grad_enabled(learns):
                operands = _index_operands(compressor.indexer, x.detach(), latent.detach(), tokens, (cos, sin))
            chosen = starts.new_empty(len(x), min(most, compressor.indexer.index_topk))
            select_from_floats(*operands, quantize, row_starts=starts, row_ends=ends, out=chosen)
            chosen, operands = (chosen + starts[:, None]).where(chosen >= 0, -1), operands if learns else None
        older = KVPool(_entries(compressor, x, tokens).to(q.dtype), chosen, ends - starts)

    sink = module.sinks.float()
    out = sparse_mla(q, window, older, scale=module.scaling, sink=sink)
    if operands is not None and older is not None:
        with torch.no_grad():
            others = torch.logaddexp(sparse_mla(q, window, scale=module.scaling, return_lse=True)[1], sink)
        form: dict[str, Any] = (
            {"indices": older.indices} if losses.form == "sparse" else {"row_starts": starts, "row_ends": ends}
        )
        losses.add(indexer_loss(*operands, q, older.cache, **form, scale=module.scaling, other_lse=others), len(x))

    out = _turned(out, cos, -sin).reshape(len(x), module.config.o_groups, -1)
    out = module.o_b_proj(module.o_a_proj(out).flatten(1))
    return out.new_zeros(lead.numel(), out.shape[1]).index_copy(0, tokens.places, out).unflatten(0, lead)
