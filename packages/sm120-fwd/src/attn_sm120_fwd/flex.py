"""The portable tier, for a user's `score_mod` and `mask_mod`: PyTorch's FlexAttention, compiled."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Mod = Callable[..., Tensor]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, left: int, right: int, scale: float, score_mod: Mod | None, mask_mod: Mod | None
) -> tuple[Tensor, Tensor]:
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    (batch, queries, heads, _), keys, blocks = q.shape, k.shape[1], None
    if left >= 0 or right >= 0 or mask_mod is not None:
        # As a tensor, so that other lengths need no other kernel.
        low, high = (
            q.new_full((), x, dtype=torch.int32)
            for x in (keys - queries - left if left >= 0 else -queries, keys - queries + right if right >= 0 else keys)
        )

        def is_visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            in_band = (j - i >= low) & (j - i <= high)
            return in_band if mask_mod is None else in_band & mask_mod(b, h, i, j)

        sequences, own_heads = (None, None) if mask_mod is None else (batch, heads)
        blocks = create_block_mask(is_visible, sequences, own_heads, queries, keys, device=q.device)
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    # In torch 2.11, the kernel that it chooses for few queries gave a wrong lse under a window.
    out, aux = flex_attention(
        q, k, v, score_mod, blocks, scale, enable_gqa=True, kernel_options={"FORCE_USE_FLEX_ATTENTION": True},
        return_aux=AuxRequest(lse=True),
    )  # fmt: skip
    return out.transpose(1, 2).contiguous(), aux.lse.transpose(1, 2).contiguous()  # type: ignore[union-attr]


@functools.cache
def _compiled() -> Any:
    return torch.compile(_attend)


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: None, causal: bool, left: int, right: int, scale: float, with_lse: bool,
    *, score_mod: Mod | None = None, mask_mod: Mod | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    left, right = (min(side, q.shape[1] + k.shape[1]) for side in (left, 0 if causal else right))
    return (_attend if torch.compiler.is_compiling() else _compiled())(q, k, v, left, right, scale, score_mod, mask_mod)
