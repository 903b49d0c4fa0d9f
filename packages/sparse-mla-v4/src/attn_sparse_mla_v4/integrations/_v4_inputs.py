"""Checks that a transformers call asks for what the layer computes: causal attention over each row's real tokens."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from attn_sparse_mla_v4.integrations._v4_training import Tokens

_HIDDEN = -1e4  # a bias at or below this leaves a key no weight
_CELLS = 2**26  # of a mask, compared at once
_ARGUMENTS = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds")


def keep_padding_flat(model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any] | None:
    """A hook before the model's forward. Without a past, it gives the masks that the model would expand to T x T."""
    given = dict(zip(_ARGUMENTS, arguments, strict=False)) | options
    x = given["inputs_embeds"] if given.get("inputs_embeds") is not None else given.get("input_ids")
    mask, cache = given.get("attention_mask"), given.get("cache", given.get("past_key_values"))
    if not isinstance(x, Tensor) or x.ndim < 2 or not getattr(model.config, "is_causal", True):
        return None
    if not (mask is None or (isinstance(mask, Tensor) and mask.shape == x.shape[:2])):
        return None
    if cache is not None and cache.get_seq_length():
        return None
    is_real = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask.to(x.device) != 0
    masks = {"sliding_attention": is_real}
    if set(model.config.layer_types) != {"sliding_attention"}:
        masks["compression"] = torch.nn.functional.pad(is_real.cumsum(1), (1, 0))
    if len(arguments) > 1:
        return (arguments[0], masks, *arguments[2:]), options
    return arguments, options | {"attention_mask": masks}


def real_tokens(
    mask: object, rows: int, tokens: int, earlier: Tensor, first_key: int, window: int, sequences: Tensor | None = None
) -> Tensor:
    """Which of each row's tokens so far are no padding. The mask's columns begin at the token `first_key`.

    `sequences` numbers the packed sequences of a call without a past. Between them the mask may say anything.
    """
    seen = earlier.shape[1]
    if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == (rows, tokens) and not seen:
        return mask.cpu()
    is_additive = isinstance(mask, Tensor) and mask.is_floating_point() and mask.ndim == 4
    if not isinstance(mask, Tensor) or not (
        is_additive
        and len(mask) in (1, rows)
        and mask.shape[2] == tokens
        and mask.shape[3] >= seen + tokens - first_key
    ):
        found = f"{mask.dtype} of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else repr(mask)
        raise ValueError(
            f"attention_mask gives the window {found}; enable_v4 takes a 2-D mask of padding, or an additive "
            f"one of shape ({rows}, 1, {tokens}, {seen + tokens - first_key})"
        )
    mask = mask.expand(rows, -1, -1, -1)
    # A real token sees itself.
    is_real = torch.cat([earlier, (mask[:, 0].diagonal(seen - first_key, 1, 2) == 0).cpu()], dim=1)
    is_key = torch.nn.functional.pad(is_real[:, first_key:], (0, first_key + mask.shape[3] - seen - tokens))
    is_key, keys = is_key.to(mask.device)[:, None, None], first_key + torch.arange(mask.shape[3], device=mask.device)
    for first in range(0, tokens, step := max(1, _CELLS // mask[:, :, 0].numel())):
        part = mask[:, :, first : first + step]
        queries = seen + first + torch.arange(part.shape[2], device=mask.device)[:, None]
        is_visible = is_key & (keys <= queries) & (keys > queries - window)
        is_wrong = torch.where(is_visible, part != 0, ~(part <= _HIDDEN))
        if sequences is not None:
            is_wrong[..., :tokens] &= sequences[:, None, first : first + step, None] == sequences[:, None, None]
        if is_wrong.any():
            row, head, query, key = is_wrong.nonzero()[0].tolist()
            raise ValueError(
                f"attention_mask has {float(part[row, head, query, key]):g} in row {row}, for query {first + query} "
                f"and key {key}; enable_v4 takes only padding and the model's causal window of {window}"
            )
    return is_real


def check_compression(counts: object, is_real: Tensor, tokens: int) -> None:
    """That mask ends with the number of real tokens before this call, and after each of its tokens."""
    expected = torch.nn.functional.pad(is_real.cumsum(1), (1, 0))[:, -tokens - 1 :]
    is_table = isinstance(counts, Tensor) and counts.ndim == 2 and len(counts) in (1, len(expected))
    given = (
        counts[:, -tokens - 1 :].cpu().expand(len(expected), -1) if isinstance(counts, Tensor) and is_table else None
    )
    if given is None or not torch.equal(given.long(), expected):
        raise ValueError(
            "attention_mask gives the compressors other padding than the window and the cache have; "
            "enable_v4 takes the same for all"
        )


def check_positions(position_ids: Tensor, is_real: Tensor, tokens: int, has_entries: bool) -> None:
    counts = is_real.cumsum(1)
    has_gap = (is_real & ((counts > 0) & ~is_real).cumsum(1).bool()).any(1, keepdim=True)
    slots, counts, is_real = torch.arange(is_real.shape[1])[-tokens:], counts[:, -tokens:], is_real[:, -tokens:]
    given = position_ids.cpu().expand_as(counts)
    # Without entries only distances matter, and the model may then count padding at the ends too.
    is_counted = (given == counts - 1) | ~is_real
    is_slot = ((given == slots) | ~is_real).all(1, keepdim=True) & ~has_gap
    is_fine = is_counted if has_entries else is_counted | is_slot
    if (wrong := (~is_fine).nonzero()).numel():
        row, token = wrong[0].tolist()
        raise ValueError(
            f"position_ids has {int(given[row, token])} at token {token} of row {row}; "
            f"it takes {int(counts[row, token] - 1)}, the number of tokens before it"
        )


def packed_tokens(mask: object, position_ids: Tensor, x: Tensor, window: int, ratios: Iterable[int]) -> Tokens:
    """For training. A sequence begins at a row's first real token, and wherever a position is 0."""
    (rows, tokens, _), nothing = x.shape, torch.zeros(len(x), 0, dtype=torch.bool, device="cpu")
    given = position_ids.expand(rows, tokens)
    is_real = real_tokens(mask, rows, tokens, nothing, 0, window, (given == 0).cumsum(1))
    places = is_real.flatten().nonzero()[:, 0]
    given, numbers = given.cpu().flatten()[places], torch.arange(len(places), device="cpu")
    firsts = (numbers * ((given == 0) | (is_real.cumsum(1).flatten()[places] == 1))).cummax(0).values
    positions = numbers - firsts
    # Without entries only distances matter.
    expected = positions if (ratios := list(ratios)) else positions + given[firsts]
    if (wrong := (given != expected).nonzero()).numel():
        row, token = divmod(int(places[wrong[0]]), tokens)
        raise ValueError(
            f"position_ids has {int(given[wrong[0]])} at token {token} of row {row}; "
            f"it takes {int(expected[wrong[0]])}, or 0 where a packed sequence begins"
        )
    ends = {ratio: ((positions + 1) % ratio == 0).nonzero()[:, 0].to(x.device) for ratio in ratios}
    return Tokens(places.to(x.device), positions.to(x.device), ends, int(positions.max()) + 1 if len(places) else 0)


def check_offsets(offsets: object, tokens: Tokens) -> None:
    """A collator may also list where the packed sequences begin."""
    if offsets is None:
        return
    starts = [*(tokens.positions == 0).nonzero()[:, 0].tolist(), len(tokens.positions)]
    if not isinstance(offsets, Tensor) or offsets.flatten().tolist() != starts:
        raise ValueError(f"cu_seq_lens_q is {offsets}; it takes {starts}, where position_ids begin their sequences")
