"""Compiles the Triton kernels for some GPUs without running them, and prints their resources as JSON.

It launches through the backend's own code, on CPU tensors.
"""

import json
import sys

import torch
from triton_compiler import compiling_for

from attn_core import BlockSparseArgs
from attn_vsa._backends.triton import approximate, tuning
from attn_vsa._backends.triton import block_sparse as backend
from attn_vsa._ops.approximate.args import ApproximateArgs


def block_sparse(dtype, head_dim, block_size, blocks=4, width=2, ragged=False, int8=False):
    shape = (1, blocks * block_size, 2, head_dim)
    q, k, v = (torch.zeros(shape, dtype=getattr(torch, dtype), requires_grad=not int8) for _ in range(3))
    indices = torch.zeros(1, 2, blocks, width, dtype=torch.int32)
    counts, lengths = (indices[..., 0].clone(), indices[0, 0, :, 0].clone()) if ragged else (None, None)
    out, _ = backend.forward(BlockSparseArgs(q, k, v, indices, counts, lengths, block_size, 0.1, True, int8=int8))
    if not int8:
        out.backward(torch.zeros_like(out))


def approximation(dtype, head_dim, tokens):
    q = torch.zeros(1, tokens, 2, head_dim, dtype=getattr(torch, dtype))
    approximate.forward(ApproximateArgs(q, q, q, None, 0.5, None, 0, 0, None, None, 0.1))


def main(capability, calls):
    tuning.capability, tuning.pooled_dtype = (lambda device: divmod(capability, 10)), (lambda x: torch.bfloat16)
    torch.empty_like = torch.zeros_like  # no kernel runs, and orders must stay in range
    launched = []
    for call in calls:
        with compiling_for(capability) as kernels:
            launched.append(kernels)
            (approximation if "tokens" in call else block_sparse)(**call)
    return launched


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    print(json.dumps({arch: main(int(arch.removeprefix("sm")), calls) for arch, calls in asked.items()}))
