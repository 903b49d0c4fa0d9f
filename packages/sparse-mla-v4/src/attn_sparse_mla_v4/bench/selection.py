"""Suites for the choice of entries."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_core import explain
from attn_core.plugin import Race, Suite
from attn_sparse_mla_v4 import IndexKeys, allocate_cache, index_logits, learned_topk

_TOPK = [(4096, 8192, 512), (4096, 32768, 512), (4096, 131072, 512), (4096, 32768, 1024), (64, 16384, 1024)]
_PREFILL_KEYS, _QUERIES = (8192, 32768, 131072), 4096
_DECODE = [(64, 1, 16384), (64, 2, 16384), (8, 1, 262144), (1, 1, 16384)]
_HEADS, _DIM, _PAGE = 64, 128, 64


class _Logits:
    """Standard-normal codes and weights. In prefill, the queries are the last 4096 tokens of one request."""

    def __init__(self, requests: int, tokens: int, count: int, device: torch.device) -> None:
        normal = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
        lead = (requests, tokens) if requests else (tokens,)
        self.q, self.weights = normal(*lead, _HEADS, _DIM).to(torch.float8_e4m3fn), normal(*lead, _HEADS)
        self.ends = (count - (tokens - 1 - torch.arange(tokens, device=device)) // 4).int().expand(lead).contiguous()
        codes = normal(max(requests, 1) * count, _DIM).to(torch.float8_e4m3fn)
        self.keys = IndexKeys(codes, normal(len(codes)).exp())
        if requests:
            self.cache = allocate_cache(len(codes) // _PAGE, _PAGE, "index-fp8", device=device)
            table = normal(len(self.cache)).argsort().int().view(requests, -1)
            scales, self.keys = self.keys.scales, IndexKeys.from_cache(self.cache, table)
            self.keys.codes.copy_(codes.view(-1, _PAGE, _DIM))
            self.keys.scales.copy_(scales.view(-1, _PAGE))
        self.out = self.weights.new_empty(self.ends.numel(), count)

    def run(self) -> Tensor:
        return index_logits(self.q, self.keys, self.weights, row_ends=self.ends, out=self.out)

    def peer(self, library: Any) -> Any:
        keys, weights = self.keys, self.weights.flatten(0, -2)
        if keys.block_table is None:
            arguments = self.q, (keys.codes, keys.scales), weights, torch.zeros_like(self.ends), self.ends
            return partial(library.fp8_mqa_logits, *arguments, clean_logits=False)
        plan = library.get_paged_mqa_logits_metadata(self.ends, _PAGE, library.get_num_sms())
        paged = self.q, self.cache, weights, self.ends, keys.block_table, plan, self.out.shape[1]
        return partial(library.fp8_paged_mqa_logits, *paged, clean_logits=False)

    def error(self, _: str, logits: Tensor) -> float:
        """On the last request, or the last query of a prefill."""
        table = self.keys.block_table
        keys = IndexKeys(self.keys.codes, self.keys.scales, None if table is None else table[-1:])
        exact = index_logits(self.q[-1:], keys, self.weights[-1:], row_ends=self.ends[-1:], backend="reference")
        seen = exact.isfinite()
        return float((logits[-len(exact) :] - exact)[seen].norm() / exact[seen].norm())


def _logits_race(requests: int, tokens: int, count: int, device: torch.device, library: Any) -> Race:
    workload = _Logits(requests, tokens, count, device)
    peers = {"deepgemm": workload.peer(library)} if library else {}
    return Race(
        label=f"{f'decode {requests} x {tokens}' if requests else f'prefill {tokens}'}, {count} keys",
        contenders={str(explain(workload.run).selected): workload.run, **peers},
        error=workload.error,
        flops=2 * _HEADS * _DIM * int(workload.ends.sum()),
    )


def _logits(shapes: list[tuple[int, int, int]], device: torch.device) -> Suite:
    if device.type != "cuda":
        return Suite(notes=["It needs a GPU."])
    try:
        import deep_gemm as library

        note = f"The peer is DeepGEMM {getattr(library, '__version__', 'of an unknown version')}."
    except Exception as error:
        library, note = None, f"Install DeepGEMM to compare with it ({type(error).__name__}: {error})."
    return Suite(races=[partial(_logits_race, *shape, device, library) for shape in shapes], notes=[note])


def logits(device: torch.device) -> Suite:
    return _logits([(0, _QUERIES, count) for count in _PREFILL_KEYS], device)


def paged_logits(device: torch.device) -> Suite:
    return _logits(_DECODE, device)


def _topk_race(rows: int, columns: int, k: int, device: torch.device) -> Race:
    logits = torch.randn(rows, columns, device=device, generator=torch.Generator(device).manual_seed(0))
    best = logits.topk(k).values

    def error(_: str, indices: Tensor) -> float:
        """A single wrong value disqualifies."""
        return float(not torch.equal(logits.gather(1, indices.long()).sort(descending=True).values, best))

    return Race(
        label=f"{rows} rows, top {k} of {columns}",
        contenders={
            str(explain(learned_topk, logits, k).selected): partial(learned_topk, logits, k),
            "torch.topk": lambda: logits.topk(k, sorted=False).indices,
        },
        error=error,
    )


def topk(device: torch.device) -> Suite:
    if device.type != "cuda":
        return Suite(notes=["It needs a GPU."])
    return Suite(races=[partial(_topk_race, *shape, device) for shape in _TOPK])
