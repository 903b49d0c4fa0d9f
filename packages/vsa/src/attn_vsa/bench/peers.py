"""Other libraries' kernels on our workloads. Each takes and returns [B, H, S, D], prepared outside the timing."""

import importlib
from collections.abc import Callable
from importlib import metadata

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attn_vsa.bench.workloads import Workload

Peer = Callable[[Workload], Callable[[], Tensor]]


def _heads_first(workload: Workload) -> list[Tensor]:
    return [x.transpose(1, 2).contiguous() for x in (workload.q, workload.k, workload.v)]


def fastvideo(kernel: str, device: torch.device) -> tuple[dict[str, Peer], str]:
    """FastVideo's "tk" or "triton" forward if it can run here, and a note that says which version or why not."""
    if device.type != "cuda" or (kernel == "tk" and torch.cuda.get_device_capability(device) != (9, 0)):
        return {}, f"FastVideo's {kernel} kernel does not run on this device."
    try:
        version = metadata.version("fastvideo-kernel")
        module = importlib.import_module("fastvideo_kernel.block_sparse_attn")
        function = module.block_sparse_attn_sm90 if kernel == "tk" else module.block_sparse_attn_triton
    except metadata.PackageNotFoundError:
        return {}, "Install fastvideo-kernel to compare with it."
    except Exception as error:
        return {}, f"fastvideo-kernel fails to import ({type(error).__name__}: {error})."

    def prepare(workload: Workload) -> Callable[[], Tensor]:
        lists = torch.nn.functional.pad(workload.indices, (0, workload.blocks - workload.shape.topk))
        arguments = (*_heads_first(workload), lists, workload.counts, workload.block_lengths)
        return lambda: function(*arguments)[0]

    return {f"fastvideo-{kernel}": prepare}, f"The peer is fastvideo-kernel {version}."


def sdpa(workload: Workload) -> Callable[[], Tensor]:
    """PyTorch's attention on full blocks, with a dense mask unless every block is listed."""
    q, k, v = _heads_first(workload)
    mask, size = None, workload.shape.block_size
    if workload.shape.topk < workload.blocks:
        listed = q.new_zeros(*workload.counts.shape, workload.blocks, dtype=torch.bool)
        mask = listed.scatter_(3, workload.indices.long(), True).repeat_interleave(size, 2).repeat_interleave(size, 3)
    return lambda: scaled_dot_product_attention(q, k, v, mask)
