"""Compiles Triton kernels for any GPU without running them, with a stand-in for Triton's driver."""

import contextlib
import re
import subprocess
import tempfile
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget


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


@contextlib.contextmanager
def compiling_for(capability):
    """Yields a list that receives the resources of each kernel that is launched. The driver stays replaced."""
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # Triton keeps its kernels by device
    triton.runtime.driver.set_active(driver)
    launched, run = [], triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        launched.append(resources(run(self, *args, warmup=True, **kwargs)))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield launched
