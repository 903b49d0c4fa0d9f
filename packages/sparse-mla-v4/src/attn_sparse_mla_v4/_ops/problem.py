"""Conformance problems that run one scenario twice: on the backend, and on the reference on the CPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_core.plugin.conformance import Inputs, Scenario, require
from attn_sparse_mla_v4 import _cache, _codecs
from attn_sparse_mla_v4._ops.quantized import FP8, Quantized, words_of

TABLE_ROWS, FAR_OUT = 600, 2**31 - 1


class Close(NamedTuple):
    """A result that follows a sum, whose order is free. Each row may have this relative L2 error."""

    rows: Tensor
    limit: float


# Of one rounding to bf16 that goes the other way, and of the few codes that it then moves by a whole step.
ROUNDED, REQUANTISED = 2**-8, {"bf16": 2**-8, "v4": 0.03, "index-fp8": 0.03, "index-mxfp4": 0.1}
Results = Mapping[str, Tensor | Close]


class Bench:
    """Makes a scenario's tensors. All that surrounds them holds bytes of 255, which in every float format are NaN."""

    def __init__(self, inputs: Inputs, device: torch.device, backend: str) -> None:
        self.device, self.backend, self.dtype, self.dims = device, backend, inputs.dtype, inputs.dims
        self._generator = torch.Generator().manual_seed(inputs.generator.initial_seed())
        self._margins: list[Tensor] = []

    def buffer(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """With a row before and after it, and 16 more elements in each row."""
        *lead, last = shape[0] + 2, *shape[1:-1], (shape[-1] + 31) // 16 * 16
        whole = torch.full((*lead, last * dtype.itemsize), 255, dtype=torch.uint8, device=self.device)
        self._margins += [whole[0], whole[-1], whole[..., shape[-1] * dtype.itemsize :]]
        return whole.view(dtype)[1:-1, ..., : shape[-1]]

    def placed(self, x: Tensor) -> Tensor:
        return self.buffer(x.dtype, *x.shape).copy_(x) if x.ndim > 1 else x.to(self.device)

    def drawn(self, *shape: int) -> Tensor:
        """Standard-normal, on the CPU."""
        return torch.randn(shape, generator=self._generator)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.placed(self.drawn(*shape).to(dtype or self.dtype))

    def varied(self, *shape: int) -> Tensor:
        """Runs of 32 channels of very unlike size, and a first one of zeros."""
        sizes = (self.drawn(*shape[:-1], shape[-1] // 32) * 4).clamp(max=12).exp2().repeat_interleave(32, -1)
        sizes.view(-1)[:128] = 0
        return self.placed((self.drawn(*shape) * sizes).to(self.dtype))

    def gain(self, channels: int) -> Tensor:
        return self.placed(1 + self.drawn(channels) / 4)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return self.placed(torch.randint(low, high, shape, generator=self._generator).to(dtype))

    def slots(self, count: int, slots: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """All different, and every fourth out of range."""
        chosen = torch.randperm(slots, generator=self._generator)[:count]
        chosen[1::4] = torch.tensor([-1, slots, FAR_OUT, -FAR_OUT]).repeat(count)[: len(chosen[1::4])]
        return chosen.to(self.device, dtype)

    def cos_sin(self) -> Tensor:
        angles = self.drawn(TABLE_ROWS, 32) * 3
        return self.placed(torch.cat([angles.cos(), angles.sin()], dim=1))

    def rotation(self, rows: int) -> dict[str, Any]:
        """Some positions are negative."""
        return {"positions": self.integers(-50, TABLE_ROWS, rows), "cos_sin": self.cos_sin()}

    def quantized(self, *shape: int) -> Quantized:
        return Quantized(self.buffer(FP8, *shape), self.buffer(torch.int32, *shape[:-1], words_of(shape[-1])))

    def cache(self, layout: str, pages: int, page_size: int, channels: int) -> Tensor:
        """Full of random rows."""
        rows = self.drawn(pages * page_size, channels)
        if layout == "bf16":
            return rows.bfloat16().view(pages, page_size, 1, channels).to(self.device)
        cache, codec = _cache.allocate_cache(pages, page_size, layout, device=self.device), _codecs.CODECS[layout]
        for part, content in zip(codec.layout.parts(cache[:, :, 0]), codec.encode(rows), strict=True):
            part.copy_(content.view(part.shape))
        return cache

    def check_margins(self) -> None:
        require(all(bool((each == 255).all()) for each in self._margins), "something beside a result was written")


def decoded(cache: Tensor) -> Tensor:
    slots = torch.arange(cache.shape[0] * cache.shape[1], device=cache.device)
    return _cache.read_cache(cache, slots) if cache.dtype == torch.uint8 else cache.flatten(0, 2)


def _judge(name: str, got: Tensor | Close, expected: Tensor | Close) -> None:
    if isinstance(got, Close) and isinstance(expected, Close):
        a, b = got.rows.cpu().double(), expected.rows.double()
        errors = (a - b).norm(dim=-1) / b.norm(dim=-1).clamp(min=1e-30)
        require((errors <= got.limit).all(), f"a row of {name} has relative error {errors.max():.3g}")
    elif isinstance(got, Tensor) and isinstance(expected, Tensor):
        a, b = (
            x.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for x in (got, expected)
        )
        require(
            torch.equal(a, b), f"{name} differs from the reference; first in bytes {(a != b).nonzero()[:3, 0].tolist()}"
        )


@dataclass(frozen=True)
class Twice:
    """Results must be the reference's bytes, unless they are `Close`."""

    run: Callable[[Bench], Results]
    inputs: Inputs

    def launch(self, backend: str) -> Results:
        return self.run(Bench(self.inputs, self.inputs.device, backend))

    def check(self, backend: str) -> None:
        bench = Bench(self.inputs, self.inputs.device, backend)
        got, expected = self.run(bench), self.run(Bench(self.inputs, torch.device("cpu"), "reference"))
        for name, result in got.items():
            _judge(name, result, expected[name])
        bench.check_margins()


def scenarios(run: Callable[..., Results], **options: Mapping[str, Any]) -> dict[str, Scenario]:
    return {name: partial(Twice, partial(run, **each)) for name, each in options.items()}
