import os
import subprocess
import sys


def torchrun(script, ranks, *arguments, on_gpu=False):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = {
        **os.environ,
        **({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    command = [*launcher, "--nproc-per-node", str(ranks), script, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr[:6000]
    return result.stdout
