"""Other libraries' kernels on our workloads."""

import importlib
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attn_core import block_sparse_attention
from attn_vsa._bench.videos import TILE, Video
from attn_vsa._bench.workloads import Workload

Peer = Callable[[Workload], Callable[[Tensor, Tensor, Tensor], Tensor]]
"""Prepares the lists, outside the timing, and returns a function of q, k and v in [B, H, S, D]."""
WholeOp = Callable[[Video], Callable[[], Tensor]]


def _from(distribution: str, module: str, name: str) -> tuple[Any, str]:
    """The function or None, and a note that says which version or why not."""
    try:
        version = metadata.version(distribution)
        function = getattr(importlib.import_module(module), name)
    except metadata.PackageNotFoundError:
        return None, f"Install {distribution} to compare with it."
    except Exception as error:
        return None, f"{module} fails to import ({type(error).__name__}: {error})."
    return function, f"One peer is {distribution} {version}."


def _from_fastvideo(module: str, name: str) -> tuple[Any, str]:
    return _from("fastvideo-kernel", f"fastvideo_kernel.{module}", name)


def _fastvideos_lists(workload: Workload) -> tuple[Tensor, Tensor, Tensor]:
    indices = torch.nn.functional.pad(workload.indices, (0, workload.blocks - workload.shape.topk))
    return indices, workload.counts, workload.block_lengths


def fastvideo(kernel: str, device: torch.device) -> tuple[dict[str, Peer], str]:
    """FastVideo's "tk" or "triton" kernel if it can run here, and a note."""
    if device.type != "cuda" or (kernel == "tk" and torch.cuda.get_device_capability(device) != (9, 0)):
        return {}, f"FastVideo's {kernel} kernel does not run on this device."
    function, note = _from_fastvideo("block_sparse_attn", f"block_sparse_attn_{'sm90' if kernel == 'tk' else kernel}")

    def prepare(workload: Workload) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        lists = _fastvideos_lists(workload)
        return lambda q, k, v: function(q, k, v, *lists)[0]

    return {f"fastvideo-{kernel}": prepare} if function else {}, note


class _Joined(torch.autograd.Function):
    """A forward and a backward that a library offers as two functions."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, lists: Any, *qkv: Tensor) -> Tensor:
        out, lse = forward(*qkv, *lists)
        ctx.differentiate, ctx.lists = backward, lists
        ctx.save_for_backward(*qkv, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, *grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.differentiate(*grad_out, *ctx.saved_tensors, *ctx.lists)


def fastvideo_sm100a(sample: Workload, trains: bool) -> tuple[dict[str, Peer], str]:
    """Its Blackwell kernels if they work here, and a note. Its builds differ in that, so they are tried."""
    forward, note = _from_fastvideo("block_sparse_attn_sm100a", "block_sparse_attn_sm100a")
    backward = None
    if forward and trains:
        backward, note = _from_fastvideo("block_sparse_attn_bwd_sm100a", "block_sparse_attn_backward_sm100a")
    if not (backward if trains else forward):
        return {}, note

    def prepare(workload: Workload) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        lists = _fastvideos_lists(workload)
        if trains:
            return partial(_Joined.apply, forward, backward, lists)
        return lambda q, k, v: forward(q, k, v, *lists, need_lse=False)[0]

    try:
        qkv = [x.transpose(1, 2).contiguous().requires_grad_(trains) for x in (sample.q, sample.k, sample.v)]
        out = prepare(sample)(*qkv)
        if trains:
            out.backward(out.detach())
    except Exception as error:
        return {}, f"FastVideo's sm100a {'backward' if trains else 'forward'} does not run here ({error})."
    return {"fastvideo-sm100a": prepare}, note


def cudnn_frontend() -> tuple[dict[str, Peer], str]:
    """For full blocks of 64 or 128. Its backward plans in every call, as ours does."""
    api, note = _from("nvidia-cudnn-frontend", "cudnn.block_sparse_attention", "api")

    def prepare(workload: Workload) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        size = workload.shape.block_size

        def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
            found = api.block_sparse_attention_forward(*arguments, sparse_block_size=size)
            return found["o_tensor"], found["lse_tensor"]

        def backward(*arguments: Any) -> list[Tensor]:
            found = api.block_sparse_attention_backward(*arguments, sparse_block_size=size)
            return [found[f"d{name}_tensor"] for name in "qkv"]

        return partial(_Joined.apply, forward, backward, (workload.indices, workload.shape.topk))

    return {"cudnn": prepare} if api else {}, note


def flash_attn_4() -> tuple[dict[str, Peer], str]:
    """For full blocks of 128. The inverted lists of its backward are made outside the timing."""
    (function, _), (lists_type, note) = (
        _from("flash-attn-4", f"flash_attn.cute.{module}", name)
        for module, name in (("interface", "flash_attn_func"), ("block_sparsity", "BlockSparseTensorsTorch"))
    )

    def lists(listed: Tensor) -> Any:
        counts, indices = listed.sum(3).int().contiguous(), (~listed).argsort(stable=True).int().contiguous()
        return lists_type(0 * counts, 0 * indices, counts, indices, block_size=(128, 128))

    def prepare(workload: Workload) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        listed = _listed(workload)
        call = partial(function, block_sparse_tensors=lists(listed), block_sparse_tensors_bwd=lists(listed.mT))
        return lambda *qkv: call(*(x.transpose(1, 2) for x in qkv))[0].transpose(1, 2)

    return {"flash-attn-4": prepare} if lists_type else {}, note


def _listed(workload: Workload) -> Tensor:
    listed = workload.q.new_zeros(*workload.counts.shape, workload.blocks, dtype=torch.bool)
    return listed.scatter_(3, workload.indices.long(), True)


def our_triton(workload: Workload) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return block_sparse_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            workload.indices,
            workload.counts,
            block_size=workload.shape.block_size,
            block_lengths=workload.block_lengths,
            backend="vsa.triton",
        ).transpose(1, 2)

    return run


def fastvideo_whole_op() -> tuple[dict[str, WholeOp], str]:
    """With the tiling and untiling that a model must put around it. Their indices are made outside the timing."""
    function, note = _from_fastvideo("ops", "video_sparse_attn")

    def prepare(video: Video) -> Callable[[], Tensor]:
        sizes, slots = video.tiling.block_lengths, video.tiling.slots
        shape = (1, video.clip.heads, len(sizes) * video.tiling.block_size, video.grad_out.shape[3])

        def run() -> Tensor:
            q, k, v, gate = (x.new_zeros(shape).index_copy_(2, slots, x.transpose(1, 2)) for x in video.inputs)
            out: Tensor = function(q, k, v, sizes, sizes, video.topk, TILE, gate)
            return out.transpose(1, 2).index_select(1, slots)

        return run

    return {"fastvideo": prepare} if function else {}, note


def sol_attention() -> tuple[Callable[..., Tensor] | None, str]:
    return _from("comfy-kitchen", "comfy_kitchen", "sol_attn")


def cudnn(video: Video) -> Callable[[], Tensor]:
    def run() -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in video.inputs)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v).transpose(1, 2)

    return run


def sdpa(workload: Workload) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """PyTorch's attention on full blocks, with a dense mask unless every block is listed."""
    mask, size = None, workload.shape.block_size
    if workload.shape.topk < workload.blocks:
        mask = _listed(workload).repeat_interleave(size, 2).repeat_interleave(size, 3)
    return lambda q, k, v: scaled_dot_product_attention(q, k, v, mask)
