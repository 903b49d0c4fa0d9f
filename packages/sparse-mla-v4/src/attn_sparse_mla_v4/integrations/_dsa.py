"""The attention layers and indexers of transformers' DeepSeek-V3.2 and GLM-5, as `enable_dsa` leaves them.

Both keep the model's own cache. Its mask has each row's running count of real tokens, and ends with those before this
call and after each of its tokens. It begins with negative numbers for unused room, and jumps between packed sequences.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from attn_core import KVPool, sparse_mla
from attn_core.plugin import caches, checks, without_backward
from attn_sparse_mla_v4._codecs import FP8_FLOOR
from attn_sparse_mla_v4._ops.index_logits.keys import IndexKeys
from attn_sparse_mla_v4._ops.select_entries import select_entries, select_unquantised
from attn_sparse_mla_v4._ops.slicing import slices
from attn_sparse_mla_v4.integrations._options import check_options

CHUNK = 2048  # the tokens of a row that are worked on at once
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")  # the mask has taken them in
Rotate = Callable[..., tuple[Tensor, Tensor]]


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


def _select_in_fp8(q: Tensor, keys: Tensor, weights: Tensor, k: int, **options: Tensor) -> None:
    (q, of_q), (keys, of_keys) = (caches.to_fp8(x, x.shape[-1], FP8_FLOOR) for x in (q, keys))
    weights = weights * caches.scale_of(of_q[..., 0])
    select_entries(q, IndexKeys(keys, caches.scale_of(of_keys[..., 0])), weights, k, **options)  # type: ignore[arg-type]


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
    (rows, tokens, _), rotary, k = hidden_states.shape, module.qk_rope_head_dim, module.index_topk
    q = module.wq_b(q_resid).unflatten(2, (module.n_heads, -1))
    keys = module.k_norm(module.wk(hidden_states))[:, :, None]
    turned = family.rotate_index(q[..., :rotary], keys[..., :rotary], *position_embeddings, unsqueeze_dim=2)
    q[..., :rotary], keys[..., :rotary] = turned
    keys = family.without_padding(keys[:, :, 0], attention_mask)
    if cache is not None:
        keys = cache.update_compressed_states(keys, module.layer_idx, attention_mask, tokens)
    weights = module.weights_proj(hidden_states.to(module.weights_proj.weight.dtype)).float()
    weights = weights * (module.softmax_scale * module.n_heads**-0.5)

    counts = torch.atleast_2d(attention_mask).expand(rows, -1).contiguous()
    (starts, ends), chosen = _ranges(counts, tokens), counts.new_empty(rows, tokens, k, dtype=torch.int32)
    select: Callable[..., None] = _select_in_fp8 if quantize else select_unquantised
    with torch.autocast(q.device.type, enabled=False):
        for row in range(rows):
            for part in slices(tokens, CHUNK):
                # Each later token has a key of its own at the end, which these do not see.
                seen, out = keys[row, : keys.shape[1] - (tokens - part.stop)].to(q.dtype), chosen[row, part]
                bounds = {"row_starts": starts[row, part], "row_ends": ends[row, part]}
                select(q[row, part], seen, weights[row, part], k, **bounds, out=out)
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
    check_options("enable_dsa", module, {x: y for x, y in options.items() if len(shape) > 1 or x not in _PACKING})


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


def _attend(module: Any, plain: Tensor, rotary: Tensor, latents: Tensor, pool: Tensor, chosen: Tensor) -> Tensor:
    """Queries are [rows, H, tokens, channels]. They are carried into the latents' space, and the results out of it."""
    (rows, heads, tokens, _), (of_keys, of_values, bias) = plain.shape, _expansion(module, latents)
    out, cache = plain.new_empty(rows * tokens, heads, module.v_head_dim), pool.flatten(0, -2)[:, None]
    firsts = torch.arange(rows, dtype=torch.int32, device=chosen.device)[:, None, None] * pool.shape[-2]
    slots = (chosen + firsts).where(chosen >= 0, -1).flatten(0, 1)
    plain, rotary = (x.transpose(0, 1).flatten(1, 2) for x in (plain, rotary))
    with torch.autocast(plain.device.type, enabled=False):
        for part in slices(rows * tokens, CHUNK):
            q = torch.cat([plain[:, part] @ of_keys.mT, rotary[:, part]], dim=2).transpose(0, 1)
            mixed = sparse_mla(q, KVPool(cache, slots[part]), scale=module.scaling)[..., : module.kv_lora_rank]
            out[part] = torch.baddbmm(bias, mixed.transpose(0, 1), of_values).transpose(0, 1)
    return out.view(rows, tokens, -1)


def forward(
    module: Any,
    family: Family,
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
    with torch.no_grad():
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
        pool = torch.cat([latents, keys], dim=3).to(q.dtype)
        out = module.o_proj(_attend(module, plain, rotary.to(q.dtype), latents, pool, cast(Tensor, chosen)))
    out = without_backward("a model under enable_dsa", out, x, *module.parameters())
    return (out, None, chosen) if family.shares_selections else (out, None)
