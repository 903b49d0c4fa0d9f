"""Suites for the choice of entries."""

from functools import partial
from typing import Any

import torch

from attn_core import explain
from attn_core.plugin import Race, Suite, bench
from attn_sparse_mla_v4 import IndexKeys, _codecs, allocate_cache, index_logits, learned_topk, select_entries
from attn_sparse_mla_v4._bench.peers import beside_deep_gemm, planned_topk, sglang_topk

_QUERIES = 4096
_PREFILL = [(0, _QUERIES, count) for count in (8192, 32768, 131072)]
_DECODE = [(64, 1, 16384), (64, 2, 16384), (8, 1, 262144), (1, 1, 16384)]
_TOPK = [(_QUERIES, count) for _, _, count in _PREFILL] + [(1, 131072), (16, 32768), (64, 16384), (128, 131072)]
_DIM, _PAGE, _K = 128, 64, 512


class _Logits:
    """Standard-normal codes and weights. In prefill, the queries are the last 4096 tokens of one request.

    With `others`, all requests but the first have only so many keys.
    """

    def __init__(
        self,
        requests: int,
        tokens: int,
        count: int,
        device: torch.device,
        *,
        heads: int = 64,
        others: int = 0,
        mxfp4: bool = False,
    ) -> None:
        normal = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))

        def drawn(*lead: int) -> tuple[torch.Tensor, torch.Tensor]:
            if not mxfp4:
                return normal(*lead, _DIM).to(torch.float8_e4m3fn), normal(lead).exp()
            codes, exponents = _codecs.to_mxfp4(normal(*lead, _DIM).view(-1, _DIM))
            return codes.view(*lead, -1), exponents.view(torch.int32).view(lead)

        lead = (requests, tokens) if requests else (tokens,)
        (self.q, q_scales), self.weights = drawn(*lead, heads), normal(*lead, heads)
        self.q_scales = q_scales if mxfp4 else None
        self.ends = (count - (tokens - 1 - torch.arange(tokens, device=device)) // 4).int().expand(lead).contiguous()
        self.ends[1:] -= count - (others or count)
        codes, scales = drawn(count + max(requests - 1, 0) * (others or count))
        self.keys = IndexKeys(codes, scales)
        if requests:
            layout = "index-mxfp4" if mxfp4 else "index-fp8"
            self.cache = allocate_cache(len(codes) // _PAGE, _PAGE, layout, device=device)
            pages = normal(len(self.cache)).argsort().int()
            table = pages.new_zeros(requests, count // _PAGE)
            table[torch.arange(0, count, _PAGE, device=device) < self.ends[:, -1:]] = pages
            self.keys = IndexKeys.from_cache(self.cache, table)
            self.keys.codes.copy_(codes.unflatten(0, (-1, _PAGE)))
            self.keys.scales.copy_(scales.view(-1, _PAGE))
        self.out = self.weights.new_empty(self.ends.numel(), count)
        self.label = f"{f'decode {requests} x {tokens}' if requests else f'prefill {tokens}'}, {count} keys"
        self.label += f" among {others}" * bool(others) + f", H {heads}"
        self.flops = 2 * heads * _DIM * int(self.ends.sum())

    def run(self) -> torch.Tensor:
        return index_logits(self.q, self.keys, self.weights, q_scales=self.q_scales, row_ends=self.ends, out=self.out)

    def peer(self, library: Any) -> Any:
        keys, weights = self.keys, self.weights.flatten(0, -2)
        if keys.block_table is None:
            arguments = self.q, (keys.codes, keys.scales), weights, torch.zeros_like(self.ends), self.ends
            return partial(library.fp8_mqa_logits, *arguments, clean_logits=False)
        plan = library.get_paged_mqa_logits_metadata(self.ends, _PAGE, library.get_num_sms())
        paged = self.q, self.cache, weights, self.ends, keys.block_table, plan, self.out.shape[1]
        return partial(library.fp8_paged_mqa_logits, *paged, clean_logits=False)

    def error(self, _: str, logits: torch.Tensor) -> float:
        """On the last request, or the last query of a prefill."""
        table = self.keys.block_table
        keys = IndexKeys(self.keys.codes, self.keys.scales, None if table is None else table[-1:])
        exact = index_logits(
            self.q[-1:],
            keys,
            self.weights[-1:],
            q_scales=None if self.q_scales is None else self.q_scales[-1:],
            row_ends=self.ends[-1:],
            backend="reference",
        )
        return bench.relative_error(logits[-len(exact) :][exact.isfinite()], exact[exact.isfinite()])


def _logits_race(heads: int, others: int, shape: tuple[int, int, int], device: torch.device, library: Any) -> Race:
    workload = _Logits(*shape, device, heads=heads, others=others)
    peers = {"deepgemm": workload.peer(library)} if library else {}
    return Race(
        label=workload.label,
        contenders={str(explain(workload.run).selected): workload.run, **peers},
        error=workload.error,
        flops=workload.flops,
    )


logits = partial(beside_deep_gemm, _logits_race, [(heads, 0, shape) for heads in (64, 32) for shape in _PREFILL])
_PAGED = [*((0, shape) for shape in _DECODE), (4096, (64, 1, 262144))]
paged_logits = partial(beside_deep_gemm, _logits_race, [(heads, *each) for heads in (64, 32) for each in _PAGED])


def _mxfp4_race(requests: int, tokens: int, count: int, device: torch.device) -> Race:
    workloads = {name: _Logits(requests, tokens, count, device, mxfp4=name == "mxfp4") for name in ("mxfp4", "fp8")}
    return Race(
        label=workloads["fp8"].label,
        contenders={name: workload.run for name, workload in workloads.items()},
        error=lambda name, logits: workloads[name].error(name, logits),
        flops=workloads["fp8"].flops,
    )


mxfp4_logits = partial(Suite.of, _mxfp4_race, [*_PREFILL, *_DECODE])


def _selection_race(sglang: Any, count: int, k: int, mebibytes: int, device: torch.device, library: Any) -> Race:
    workload = _Logits(0, _QUERIES, count, device)
    del workload.out
    ours = partial(
        select_entries,
        workload.q,
        workload.keys,
        workload.weights,
        k,
        row_ends=workload.ends,
        ordered=False,
        max_workspace=mebibytes << 20,
    )
    peers = {}
    if library and sglang:
        score, select = workload.peer(library), planned_topk(sglang, workload.ends, k, is_decode=False)
        peers["deepgemm + sglang"] = lambda: select(score())
    exact = index_logits(workload.q[-1:], workload.keys, workload.weights[-1:], backend="reference")[0]
    best = exact.topk(k).values
    return Race(
        label=f"{workload.label}, top {k}, {mebibytes} MiB",
        contenders={str(explain(ours).selected): ours, **peers},
        error=lambda _, chosen: bench.relative_error(exact[chosen[-1].long()].sort(descending=True).values, best),
        memory_unit=2**20,
    )


def selection(device: torch.device) -> Suite:
    shapes = [*((count, 512, 256) for _, _, count in _PREFILL), (2**18, 1024, 256), (2**18, 1024, 64)]
    sglang, note = sglang_topk()
    return beside_deep_gemm(
        partial(_selection_race, sglang), shapes, device, note, "Memory is in MiB, and includes the result."
    )


def _topk_race(sglang: Any, rows: int, columns: int, device: torch.device) -> Race:
    logits = torch.randn(rows, columns, device=device, generator=torch.Generator(device).manual_seed(0))
    best, ends = logits.topk(_K).values, torch.full((rows,), columns, dtype=torch.int32, device=device)

    def error(_: str, indices: torch.Tensor) -> float:
        """A single wrong value disqualifies."""
        return float(not torch.equal(logits.gather(1, indices.long()).sort(descending=True).values, best))

    ours = partial(learned_topk, logits, _K, row_ends=ends)
    contenders: dict[str, Any] = {str(explain(ours).selected): partial(ours, ordered=False), "in rising order": ours}
    if sglang:
        contenders["sglang"] = partial(planned_topk(sglang, ends, _K, is_decode=rows < _QUERIES), logits)
    return Race(label=f"{rows} rows, top {_K} of {columns}", contenders=contenders, error=error)


def topk(device: torch.device) -> Suite:
    sglang, note = sglang_topk()
    return Suite.of(partial(_topk_race, sglang), _TOPK, device, note)
