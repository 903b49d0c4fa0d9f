"""Checks of `int8=True` and of the approximation's kernels, for a GPU and for Triton's interpreter."""

import torch

from attn_core import block_sparse_attention, use_backend
from attn_core.plugin.conformance import Inputs
from attn_vsa import approximate_attention
from attn_vsa._ops.approximate.cases import clustered, relative_errors


def inputs_on(device, dtype, head_dim):
    return Inputs(torch.device(device), dtype, {"head_dim": head_dim}, torch.Generator().manual_seed(head_dim))


def check_int8_blocks(inputs, size, backend):
    """Ragged blocks with NaN behind them, lists with gaps and repeats, and keys with an offset and uneven channels."""
    q, k, v = inputs.qkv(2, 2 * size + 21, 6 * size + 30, 4, 2)
    lengths = torch.tensor([size, 0, 9, 27, size - 3, size, 30], device=inputs.device)
    k[..., 3] += 40
    q[..., 7], k[..., 7] = q[..., 7] / 64, k[..., 7] * 64
    k[:, :size] *= 0.1
    token = torch.arange(k.shape[1], device=inputs.device)
    k[:, token % size >= lengths[token // size]] = v[:, token % size >= lengths[token // size]] = torch.nan
    indices = torch.randint(-1, 8, (2, 4, 3, 6), generator=inputs.generator).to(inputs.device)
    counts = torch.randint(0, 7, (2, 4, 3), generator=inputs.generator).to(inputs.device)
    options = {"block_size": size, "block_lengths": lengths, "return_lse": True}
    exact, exact_lse = block_sparse_attention(
        q.float(), k.float(), v.float(), indices, counts, **options, backend="reference"
    )
    out, lse = block_sparse_attention(q, k, v, indices, counts, **options, int8=True, backend=backend)
    assert 1e-3 < relative_errors(out, exact.double()).max() < 0.04
    torch.testing.assert_close(lse, exact_lse, atol=0.2, rtol=0)


def check_steps_against_the_reference(inputs, backend, tokens):
    """With one grouping, both must measure the same errors, choose the same blocks and pool the others alike."""
    qkv, options = clustered(inputs, 1, tokens, 2, 1), {"density": 0.1, "prefix": 5, "return_state": True}
    qkv[0] += 0.2 + 0.5 * inputs.normal(*qkv[0].shape)
    qkv[1] += 0.5 * inputs.normal(*qkv[1].shape)
    qkv[2] += 2 * inputs.normal(*qkv[2].shape)
    with use_backend("reference"):
        _, state = approximate_attention(*qkv, **options)
        exact, wanted = approximate_attention(*(x.float() for x in qkv), **options, state=state)
    out, got = approximate_attention(*qkv, **options, state=state, backend=backend)
    assert wanted.curves[..., 0].min() > 0.02
    torch.testing.assert_close(got.curves, wanted.curves, atol=4e-3, rtol=0.1)
    assert relative_errors(out, exact.double()).max() < 0.3 * wanted.error.max()
