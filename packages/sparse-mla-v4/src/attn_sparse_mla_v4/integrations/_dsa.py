"""The attention layers and indexers of transformers' DeepSeek-V3.2 and GLM-5, as `enable_dsa` leaves them.

Both keep the model's own cache. Its mask has each row's running count of real tokens, and ends with those before this
call and after each of its tokens. It begins with negative numbers for unused room, and jumps between packed sequences.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from attn_core import KVPool, sparse_mla
from attn_core.plugin import checks, without_backward
from attn_sparse_mla_v4._ops.indexer_loss.api import indexer_loss
from attn_sparse_mla_v4._ops.select_entries import select_from_floats
from attn_sparse_mla_v4._ops.slicing import slices
from attn_sparse_mla_v4.integrations._indexer_losses import IndexerLosses
from attn_sparse_mla_v4.integrations._options import PACKING, check_options

CHUNK = 2048  # the tokens of a row that are worked on at once
Rotate = Callable[..., tuple[Tensor, Tensor]]
Teach = Callable[[Tensor, KVPool, Tensor], None]


class Family(NamedTuple):
    """A model's own functions, and how its layers return."""

    rotate: Rotate
    rotate_index: Rotate
    without_padding: Callable[[Tensor, Tensor], Tensor]
    shares_selections: bool
    """A layer returns its selection, for later ones that have no indexer."""


def family_of(*, is_glm: bool) -> Family:
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32
    from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

    if is_glm:
        return Family(
            glm.apply_rotary_pos_emb_interleave, glm.apply_rotary_pos_emb_interleave, glm.prepare_indexer_keys, True
        )
    return Family(v32.apply_rotary_pos_emb_interleave, v32.apply_rotary_pos_emb, v32.prepare_indexer_keys, False)


def _ranges(counts: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """The indexer's keys that each token sees. Those are stored without the padding, which sees none."""
    before, after = counts[:, -tokens - 1 : -1], counts[:, -tokens:]
    starts = ((after - 1) * (after > before + 1)).cummax(1).values
    return starts.int(), (after * (after > before)).int()


def _operands(
    indexer: Any, family: Family, x: Tensor, q_latent: Tensor, rotation: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The indexer's queries, keys and weights."""
    q, keys = indexer.wq_b(q_latent).unflatten(2, (indexer.n_heads, -1)), indexer.k_norm(indexer.wk(x))[:, :, None]
    (rotary_q, q), (rotary_keys, keys) = (each.tensor_split([indexer.qk_rope_head_dim], dim=3) for each in (q, keys))
    rotary_q, rotary_keys = family.rotate_index(rotary_q, rotary_keys, *rotation, unsqueeze_dim=2)
    q, keys = (torch.cat([turned.to(rest.dtype), rest], 3) for turned, rest in ((rotary_q, q), (rotary_keys, keys)))
    weights = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)).float()
    return q, keys[:, :, 0], weights * (indexer.softmax_scale * indexer.n_heads**-0.5)


@torch.no_grad()
def index(
    module: Any,
    family: Family,
    quantize: bool,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
) -> Tensor:
    """int32 [rows, tokens, k]: places in the row's cache, padded with -1."""
    (rows, tokens, _), k = hidden_states.shape, module.index_topk
    q, keys, weights = _operands(module, family, hidden_states, q_resid, position_embeddings)
    keys = family.without_padding(keys, attention_mask)
    if cache is not None:
        keys = cache.update_compressed_states(keys, module.layer_idx, attention_mask, tokens)

    counts = torch.atleast_2d(attention_mask).expand(rows, -1).contiguous()
    (starts, ends), chosen = _ranges(counts, tokens), counts.new_empty(rows, tokens, k, dtype=torch.int32)
    for row in range(rows):
        for part in slices(tokens, CHUNK):
            # Each later token has a key of its own at the end, which these do not see.
            seen, out = keys[row, : keys.shape[1] - (tokens - part.stop)].to(q.dtype), chosen[row, part]
            bounds = {"row_starts": starts[row, part], "row_ends": ends[row, part]}
            select_from_floats(q[row, part], seen, weights[row, part], quantize, **bounds, out=out)
            # A key's place is the first at which the count exceeds its number.
            places = torch.searchsorted(counts[row, 1:], out + starts[row, part, None].long(), right=True)
            out.copy_((places + counts[row, :1]).where(out >= 0, -1))
    return chosen


def _check(module: Any, x: Tensor, mask: object, cache: Any, options: dict[str, object]) -> None:
    from transformers.cache_utils import DynamicCache, StaticCache

    (rows, tokens, _), shape = x.shape, tuple(getattr(mask, "shape", ()))
    is_counts = isinstance(mask, Tensor) and mask.dtype in checks.INTEGERS and len(shape) in (1, 2)
    if not is_counts or shape[-1] <= tokens or shape[:-1] not in ((), (1,), (rows,)):
        raise ValueError(
            f"attention_mask reaches attention as {getattr(mask, 'dtype', mask)} of shape {shape}; "
            "enable_dsa takes a 2-D mask of padding, or cu_seq_lens_q"
        )
    if cache is not None and not isinstance(cache, (DynamicCache, StaticCache)):
        raise ValueError(f"cache is a {type(cache).__name__}; enable_dsa takes a DynamicCache or a StaticCache")
    check_options("enable_dsa", module, {x: y for x, y in options.items() if len(shape) > 1 or x not in PACKING})


def _expansion(module: Any, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What `kv_b_proj` does to a latent: [H, rank, channels] for keys and for values, and the values' bias.

    The module is asked, and not its weight, so that adapters, quantisation and offloading take part. A bias of the
    keys would move all of a query's scores alike.
    """
    rank = module.kv_lora_rank
    expanded = module.kv_b_proj(torch.eye(rank + 1, rank, dtype=like.dtype, device=like.device))
    expanded = expanded.unflatten(1, (module.num_heads, -1)).transpose(0, 1)
    of_keys, of_values = (expanded[:, :-1] - expanded[:, -1:]).split([module.qk_nope_head_dim, module.v_head_dim], 2)
    return of_keys, of_values, expanded[:, -1:, module.qk_nope_head_dim :]


def _attend(module: Any, plain: Tensor, rotary: Tensor, latents: Tensor, pool: KVPool, teach: Teach | None) -> Tensor:
    """Queries are [rows, H, tokens, channels]. They are carried into the latents' space, and the results out of it."""
    (rows, _, tokens, _), parts = plain.shape, []
    of_keys, of_values, bias = (x.to(plain.dtype) for x in _expansion(module, latents))
    plain, rotary = (x.transpose(0, 1).flatten(1, 2) for x in (plain, rotary))
    with torch.autocast(plain.device.type, enabled=False):
        # For a backward, all parts would be kept anyway.
        for part in slices(rows * tokens, rows * tokens if torch.is_grad_enabled() else CHUNK):
            q = torch.cat([plain[:, part] @ of_keys.mT, rotary[:, part]], dim=2).transpose(0, 1)
            mixed, lse = sparse_mla(q, KVPool(pool.cache, pool.indices[part]), scale=module.scaling, return_lse=True)
            parts.append(
                torch.baddbmm(bias, mixed[..., : module.kv_lora_rank].transpose(0, 1), of_values).transpose(0, 1)
            )
    if teach is not None:
        teach(q, pool, lse)
    return torch.cat(parts).reshape(rows, tokens, -1)


def _teach(
    module: Any, losses: IndexerLosses, operands: Sequence[Tensor], mask: Tensor, q: Tensor, pool: KVPool, lse: Tensor
) -> None:
    """Adds the indexer's loss. `lse` is that of the selection."""
    (rows, tokens, _), (index_q, keys, weights) = operands[2].shape, (x.flatten(0, 1) for x in operands)
    if len(pool.cache) != rows * tokens:
        raise ValueError(f"cache has other tokens than this call's; with indexer_loss={losses.form!r} it takes None")
    starts, ends = (x.flatten() for x in _ranges(torch.atleast_2d(mask).expand(rows, -1), tokens))
    is_real, keys, latents = ends > 0, keys.to(index_q.dtype), pool.cache
    form: dict[str, Any] = {"indices": pool.indices, "lse": lse}
    if losses.form == "dense":
        keys, latents, last = keys[is_real], latents[is_real], is_real.cumsum(0, dtype=torch.int32)
        form = {"row_starts": last - (ends - starts) * is_real, "row_ends": last}
    losses.add(indexer_loss(index_q, keys, weights, q, latents, **form, scale=module.scaling), is_real.sum())


def forward(
    module: Any,
    family: Family,
    losses: IndexerLosses,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    position_ids: object = None,
    prev_topk_indices: Tensor | None = None,
    **options: object,
) -> tuple[Tensor | None, ...]:
    x, chosen = hidden_states, prev_topk_indices
    _check(module, x, attention_mask, cache, options)
    if module.indexer is None and chosen is None:
        raise ValueError(
            f"prev_topk_indices is None; layer {module.layer_idx} has no indexer, and takes an earlier one's"
        )
    teach = None
    with torch.set_grad_enabled(module.training and torch.is_grad_enabled()):
        q_latent = module.q_a_layernorm(module.q_a_proj(x))
        q = module.q_b_proj(q_latent).unflatten(2, (module.num_heads, -1)).transpose(1, 2)
        latents, keys = module.kv_a_proj_with_mqa(x)[:, None].tensor_split([module.kv_lora_rank], dim=3)
        plain, rotary = q.tensor_split([module.qk_nope_head_dim], dim=3)
        rotary, keys = family.rotate(rotary, keys, *position_embeddings)
        latents = module.kv_a_layernorm(latents)
        if cache is not None:
            latents, keys = cache.update(latents, keys, module.layer_idx)
        if module.indexer is not None:
            chosen = module.indexer(x, q_latent, position_embeddings, attention_mask, cache)
        if module.indexer is not None and losses.is_wanted(module):
            operands = _operands(module.indexer, family, x.detach(), q_latent.detach(), position_embeddings)
            teach = partial(_teach, module, losses, operands, attention_mask)
        rows, places = torch.cat([latents, keys], dim=3).to(q.dtype), cast(Tensor, chosen)
        firsts = torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None, None] * rows.shape[2]
        pool = KVPool(rows.flatten(0, 2), (places + firsts).where(places >= 0, -1).flatten(0, 1))
        out = module.o_proj(_attend(module, plain, rotary.to(q.dtype), latents, pool, teach))
    if not module.training:
        out = without_backward("in evaluation mode, a model under enable_dsa", out, x, *module.parameters())
    return (out, None, chosen) if family.shares_selections else (out, None)
