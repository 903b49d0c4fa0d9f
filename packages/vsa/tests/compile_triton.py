"""Compiles the Triton kernels for some GPUs without running them, and prints their resources as JSON.

It launches through the backend's own code, on CPU tensors.
"""

import json
import sys

import torch
from triton_compiler import compiling_for

from attn_core import BlockSparseArgs
from attn_vsa._backends.triton import block_sparse as backend
from attn_vsa._backends.triton import tuning


def main(capability, calls):
    tuning.capability = lambda device: divmod(capability, 10)
    launched = []
    for call in calls:
        with compiling_for(capability) as kernels:
            launched.append(kernels)
            size, blocks = call["block_size"], call.get("blocks", 4)
            shape = (1, blocks * size, 2, call["head_dim"])
            q, k, v = (torch.zeros(shape, dtype=getattr(torch, call["dtype"]), requires_grad=True) for _ in range(3))
            indices = torch.zeros(1, 2, blocks, call.get("width", 2), dtype=torch.int32)
            counts, lengths = (
                (indices[..., 0].clone(), indices[0, 0, :, 0].clone()) if call.get("ragged") else (None, None)
            )
            out, _ = backend.forward(BlockSparseArgs(q, k, v, indices, counts, lengths, size, 0.1, True))
            out.backward(torch.zeros_like(out))
    return launched


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    print(json.dumps({arch: main(int(arch.removeprefix("sm")), calls) for arch, calls in asked.items()}))
