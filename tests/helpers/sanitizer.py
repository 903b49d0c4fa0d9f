import shutil
import subprocess
import sys

import pytest
from compiled import with_helpers


def sanitize(tool, kernels, *program):
    """Runs a Python program, which prints "launched", under compute-sanitizer."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer, of the CUDA toolkit, is not on the path")
    command = [
        *("compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "5"),
        *("--kernel-name", f"regex={kernels}", "--show-backtrace", "no"),
        # The tool keeps earlier kernels' barriers too. When its table overflows it reports errors, or hangs.
        *(("--num-cuda-barriers", "2048") if tool == "synccheck" else ()),
        *(sys.executable, *program),
    ]
    # Without the caching allocator, a stray access lands outside any allocation.
    environment = with_helpers(PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[:1000]
    assert "launched" in result.stdout
