"""Other libraries, and FlashMLA on our workloads."""

import importlib
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_core.plugin import Race, Suite, caches
from attn_sparse_mla_v4._bench.workloads import Workload

Peer = Callable[[Workload], Callable[[], Any]]


def prepared(q: Tensor, positions: Tensor, cos_sin: Tensor) -> Tensor:
    wide = q.float()
    return caches.rotated(wide * (wide.square().mean(2, keepdim=True) + 1e-6).rsqrt(), positions, cos_sin).to(q.dtype)


def _quantised(out: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
    turned = caches.rotated(out.float(), positions, cos_sin, inverse=True)
    return caches.to_fp8(turned, caches.OUTPUT_BLOCK, caches.OUTPUT_FLOOR)


def _attention(library: Any, workload: Workload, sink: Tensor) -> Callable[[Tensor], Tensor]:
    first, *others = workload.pools
    if not others:
        scale = workload.shape.d_qk**-0.5
        return lambda q: library.flash_mla_sparse_fwd(q, first.cache, first.indices[:, None], scale, 512, sink)[0]
    metadata, _ = library.get_mla_metadata()
    return lambda q: library.flash_mla_with_kvcache(
        q,
        first.cache,
        None,
        None,
        512,
        metadata,
        is_fp8_kvcache=True,
        indices=first.indices,
        attn_sink=sink,
        extra_k_cache=others[0].cache,
        extra_indices_in_kvcache=others[0].indices,
    )[0]


def prepare(library: Any, workload: Workload) -> Callable[[], Any]:
    """Heads are padded to 64 outside the timing. The steps that we fuse run under torch.compile."""
    padding = -workload.shape.heads % 64
    q = torch.nn.functional.pad(workload.q, (0, 0, 0, padding))
    attend = _attention(library, workload, torch.nn.functional.pad(workload.sink, (0, padding)))
    if not workload.shape.fused:
        return lambda: attend(q)
    before, after = torch.compile(prepared, dynamic=False), torch.compile(_quantised, dynamic=False)
    rotation = workload.positions, workload.cos_sin
    return lambda: after(attend(before(q.flatten(0, -3), *rotation).view(q.shape)).flatten(0, -3), *rotation)


def find(module: str, name: str) -> tuple[Any, str]:
    """The library if it is installed, and a note."""
    try:
        library = importlib.import_module(module)
    except Exception as error:
        return None, f"Install {name} to compare with it ({type(error).__name__}: {error})."
    version = getattr(sys.modules[module.partition(".")[0]], "__version__", "of an unknown version")
    return library, f"The peer is {name} {version}."


def flash_mla() -> tuple[dict[str, Peer], str]:
    library, note = find("flash_mla", "FlashMLA")
    return {"flashmla": lambda workload: prepare(library, workload)} if library else {}, note


def sglang_topk() -> tuple[Any, str]:
    return find("sglang.kernels.ops.attention.dsv4.topk", "SGLang")


def planned_topk(library: Any, ends: Tensor, k: int, *, is_decode: bool) -> Callable[[Tensor], Tensor]:
    """SGLang's exact top-k, in the form that it uses for that kind of step. Its plan is made outside the timing."""
    plan, zeros = library.plan_topk_v2(ends), torch.zeros_like(ends)

    def select(logits: Tensor) -> Tensor:
        out = ends.new_empty(len(ends), k)
        if is_decode:
            library.topk_transform_paged_v2(logits, ends, None, out, 1, plan)
        else:
            library.topk_transform_ragged_v2(logits, ends, out_offsets=zeros, out_indices=out)
        return out

    return select


def beside_deep_gemm(
    race: Callable[..., Race], shapes: Iterable[tuple[Any, ...]], device: torch.device, *notes: str
) -> Suite:
    library, note = find("deep_gemm", "DeepGEMM")
    return Suite.of(partial(race, library=library), shapes, device, note, *notes)
