"""Calls of the whole op that the GPU tests and the sanitizers share."""

import math

import torch

from attn_vsa import video_sparse_attention

CASES = {
    "whole_tiles": {"grid": (8, 8, 12), "topk": 5},
    "clipped_to_powers_of_two": {"grid": (5, 6, 10), "topk": 5},
    "clipped_with_gaps": {"grid": (7, 11, 7), "topk": 7},
    "clipped_to_one_token": {"grid": (5, 5, 9), "topk": 4},
    "smaller_than_a_tile": {"grid": (1, 3, 2), "topk": 1},
    "one_frame": {"grid": (1, 19, 21), "topk": 3, "tile": (1, 8, 8)},
    "one_line": {"grid": (2, 1, 300), "topk": 2, "tile": (1, 1, 128)},
    "volume_128": {"grid": (9, 7, 19), "topk": 6, "tile": (4, 4, 8)},
    "volume_128_flat": {"grid": (3, 13, 10), "topk": 3, "tile": (2, 8, 8)},
    "volume_256": {"grid": (5, 14, 20), "topk": 4, "tile": (4, 8, 8)},
    "volume_256_tall": {"grid": (20, 40, 3), "topk": 3, "tile": (8, 16, 2)},
    "every_tile": {"grid": (6, 7, 9), "sparsity": 0, "batch": 2},
    "gqa": {"grid": (5, 9, 10), "topk": 4, "batch": 2, "heads": (6, 2), "scale": 0.05},
    "prefix": {"grid": (5, 6, 10), "topk": 3, "prefix": 77, "heads": (4, 2)},
    "prefix_segments": {"grid": (6, 9, 17), "topk": 2, "prefix": (200, 1, 64, 30), "batch": 2},
    "prefix_volume_256": {"grid": (5, 9, 9), "topk": 2, "prefix": (70, 300), "tile": (4, 8, 8)},
    "prefix_and_every_tile": {"grid": (5, 6, 10), "sparsity": 0, "prefix": 130, "heads": (4, 1)},
    "many_items": {"grid": (9, 14, 22), "topk": 9, "prefix": 100, "heads": (20, 20)},
}


def draw(case, dtype=torch.bfloat16, head_dim=128, gated=True):
    """The inputs, a gradient of the output, and the call's options."""
    options = dict(case)
    batch, (heads, kv_heads), prefix = options.pop("batch", 1), options.pop("heads", (2, 2)), case.get("prefix", 0)
    tokens = math.prod(case["grid"]) + (prefix if isinstance(prefix, int) else sum(prefix))
    torch.manual_seed(tokens)
    *inputs, grad = (
        torch.randn(batch, tokens, count, head_dim, device="cuda", dtype=dtype)
        for count in (heads, kv_heads, kv_heads, heads, heads)
    )
    inputs[3] *= 16  # means are small, so this lets an error in the coarse stage show
    return inputs[: 3 + gated], grad, options


def results(inputs, grad, function=video_sparse_attention, **options):
    """The output, and given its gradient, those of the inputs."""
    q, k, v, *gate = leaves = [x.detach().requires_grad_(grad is not None) for x in inputs]
    out = function(q, k, v, gate=gate[0] if gate else None, **options)
    return [out] if grad is None else [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))]
