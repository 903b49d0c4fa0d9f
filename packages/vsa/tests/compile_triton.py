"""Compiles the Triton kernels for one GPU without running them, and prints their resources as JSON.

It launches through the backend's own code, on CPU tensors, with a stand-in for Triton's driver.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from attn_vsa.backends import triton as backend
from attn_vsa.backends.triton_kernels import tuning


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "name": kernel.name,
        "key": kernel.hash,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
    }


def main(capability, calls):
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = 0
    triton.runtime.driver.set_active(driver)
    tuning.capability = lambda device: divmod(capability, 10)
    launched, run = [], triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        launched[-1].append(resources(run(self, *args, warmup=True, **kwargs)))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        for call in calls:
            launched.append([])
            size, blocks = call["block_size"], call.get("blocks", 4)
            shape = (1, blocks * size, 2, call["head_dim"])
            q, k, v = (torch.zeros(shape, dtype=getattr(torch, call["dtype"]), requires_grad=True) for _ in range(3))
            indices = torch.zeros(1, 2, blocks, call.get("width", 2), dtype=torch.int32)
            counts, lengths = (
                (indices[..., 0].clone(), indices[0, 0, :, 0].clone()) if call.get("ragged") else (None, None)
            )
            out, _ = backend.forward(q, k, v, indices, counts, lengths, size, 0.1, True)
            out.backward(torch.zeros_like(out))
    print(json.dumps(launched))


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
