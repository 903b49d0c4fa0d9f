"""Conformance scenarios of `index_logits`, judged in fp64. Every key that no query sees holds NaN."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_core.plugin.conformance import Inputs, Scenario, require
from attn_sparse_mla_v4._cache import allocate_cache
from attn_sparse_mla_v4._ops.index_logits.api import index_logits
from attn_sparse_mla_v4._ops.index_logits.keys import IndexKeys

_UNWRITTEN, _FAR_OUT = 12345.0, 2**31 - 1
# DeepGEMM's limit, and one for each element, as a share of the sum of its terms' magnitudes.
COSINE_DISTANCE, ELEMENT = 5e-6, 1e-3


@dataclass(frozen=True)
class LogitsProblem:
    arguments: tuple[Tensor, IndexKeys, Tensor]
    options: dict[str, Any]
    expected: Tensor
    """With the value of what is left unwritten, and so a margin of one column on each side."""
    magnitudes: Tensor

    def launch(self, backend: str) -> Tensor:
        buffer = torch.full(self.expected.shape, _UNWRITTEN, device=self.arguments[0].device)
        index_logits(*self.arguments, **self.options, out=buffer[:, 1:-1], backend=backend)
        return buffer

    def check(self, backend: str) -> None:
        got, is_written = self.launch(backend).cpu().double(), self.expected != _UNWRITTEN
        wrong = (~((got - self.expected).abs() <= ELEMENT * self.magnitudes)).nonzero()
        require(not len(wrong), f"{len(wrong)} logits are wrong; the first rows and columns + 1: {wrong[:3].tolist()}")
        a, b = got[is_written], self.expected[is_written]
        require((a - b).square().sum() <= COSINE_DISTANCE * (a * a + b * b).sum(), "the cosine distance is too large")


def _paged(inputs: Inputs, codes: Tensor, scales: Tensor, page: int, holes: bool) -> IndexKeys:
    """Scatters [B, N] keys over pages. With `holes`, two pages are out of range."""
    requests, count, dim = codes.shape
    table = torch.randperm(requests * count // page + 1, generator=inputs.generator)[1:].view(requests, -1).int()
    layout = "index-mxfp4" if scales.dtype == torch.int32 else "index-fp8"
    cache = allocate_cache(table.numel() + 1, page, layout, device=inputs.device).fill_(255)
    keys = IndexKeys.from_cache(cache, table)
    keys.codes.view(torch.uint8)[table] = codes.view(torch.uint8).view(requests, -1, page, dim).to(inputs.device)
    keys.scales[table] = scales.view(requests, -1, page).to(inputs.device)
    if holes:
        table[0, :2] = torch.tensor([-1, _FAR_OUT])
    return IndexKeys(keys.codes, keys.scales, table.to(inputs.device))


def _drawn(inputs: Inputs, mxfp4: bool, *shape: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, their scales, and what the two stand for. MXFP4 takes every code, and blocks of unlike size."""
    if not mxfp4:
        codes = torch.randn(shape, generator=inputs.generator).to(torch.float8_e4m3fn)
        scales = torch.randn(shape[:-1], generator=inputs.generator).exp()
        return codes, scales, codes.double() * scales[..., None]
    nibbles = torch.randint(16, shape, generator=inputs.generator, dtype=torch.uint8)
    exponents = torch.randint(122, 130, (*shape[:-1], 4), generator=inputs.generator, dtype=torch.uint8)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    values = torch.cat([sizes, -sizes])[nibbles.long()] * (exponents.double() - 127).exp2().repeat_interleave(32, -1)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, exponents.view(torch.int32)[..., 0], values


def _problem(
    inputs: Inputs,
    *,
    lead: tuple[int, ...] = (11,),
    count: int = 700,
    page: int = 0,
    holes: bool = False,
    bounds: Sequence[tuple[int, int]] = (),
    width: int = 0,
    mxfp4: bool = False,
    **options: Any,
) -> LogitsProblem:
    normal, heads, dim = partial(torch.randn, generator=inputs.generator), *inputs.dims.values()
    requests, queries, width = lead[0] if page else 1, math.prod(lead), width or count
    (q, q_scales, exact_q), weights = _drawn(inputs, mxfp4, *lead, heads, dim), normal(*lead, heads)
    codes, scales, exact_keys = _drawn(inputs, mxfp4, requests, count, dim)
    exact_keys[0, : 2 * page * holes] = 0
    options["q_scales"], exact_q = (q_scales.to(inputs.device), exact_q) if mxfp4 else (None, q.double())
    limits = torch.tensor(bounds or [(0, count)], dtype=torch.int32).repeat(queries, 1)[:queries]
    if bounds:
        options["row_starts"], options["row_ends"] = limits.to(inputs.device).view(*lead, 2).unbind(-1)
    seen = (torch.arange(count) >= limits[:, :1]) & (torch.arange(count) < limits[:, 1:])
    unseen = ~seen.view(requests, queries // requests, count).any(1)
    codes.view(torch.uint8)[unseen], scales[unseen] = 255, -1 if mxfp4 else torch.nan
    keys = (
        _paged(inputs, codes, scales, page, holes)
        if page
        else IndexKeys(codes[0].to(inputs.device), scales[0].to(inputs.device))
    )

    expected = torch.full((queries, width + 2), _UNWRITTEN, dtype=torch.float64)
    magnitudes = torch.zeros_like(expected)
    for row, (query, weight) in enumerate(zip(exact_q.flatten(0, -3), weights.flatten(0, -2), strict=True)):
        request, shift = row * requests // queries, max(0, int(limits[row, 0])) * options.get("relative", 0)
        key = seen[row].nonzero()[:, 0]
        key = key[key - shift < width]
        products = query @ exact_keys[request, key].T
        expected[row, key - shift + 1] = weight.double() @ products.relu()
        magnitudes[row, key - shift + 1] = weight.double().abs() @ products.abs()
    return LogitsProblem((q.to(inputs.device), keys, weights.to(inputs.device)), options, expected, magnitudes)


_RANGES = [(0, 650), (3, 64), (70, 71), (200, 100), (0, 0), (130, 500), (_FAR_OUT, -_FAR_OUT), (-5, 9), (690, _FAR_OUT)]
_CONTEXTS = [(0, 1500), (0, 1501), (0, 0), (0, 1), (0, 64), (0, 65), (0, 1536)]
_decode = partial(_problem, count=1536, page=64, bounds=_CONTEXTS)

_FP8: dict[str, partial[LogitsProblem]] = {
    **{f"queries_{queries}": partial(_problem, lead=(queries,)) for queries in (1, 2, 3, 8, 9)},
    **{f"keys_{count}": partial(_problem, count=count) for count in (0, 1, 64, 65)},
    "ranges": partial(_problem, lead=(3, 7), bounds=_RANGES),
    "relative": partial(_problem, bounds=_RANGES, relative=True, width=300),
    "narrow_out": partial(_problem, bounds=_RANGES, width=150),
    "wide_out": partial(_problem, width=900),
    "one_sm": partial(_problem, lead=(30,), count=2500, bounds=[*[(0, 0)] * 16, *[(100, 2400)] * 9], max_sms=1),
    "decode": partial(_decode, lead=(7,)),
    **{f"decode_{tokens}_tokens": partial(_decode, lead=(4, tokens)) for tokens in (2, 3, 11)},
    "decode_on_two_sms": partial(_decode, lead=(7,), max_sms=2),
    "one_far_longer": partial(_decode, lead=(9,), count=8192, bounds=[(0, 70), (0, 0), (0, 8190), *[(0, 130)] * 6]),
    "many_requests": partial(_decode, lead=(150,), count=192, bounds=[(0, 190), (0, 0), (70, 130)], max_sms=7),
    "no_context": partial(_decode, lead=(3, 2), bounds=[(0, 0)]),
    **{f"pages_of_{page}": partial(_decode, lead=(3,), page=page) for page in (32, 256)},
    "pages_out_of_range": partial(_decode, lead=(2,), holes=True),
}
SCENARIOS: dict[str, Scenario] = {**_FP8, **{f"mxfp4_{name}": partial(x, mxfp4=True) for name, x in _FP8.items()}}
