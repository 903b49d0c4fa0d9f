"""A `sparse_mla` call with its expected results, worked out in fp64 without any code of the op."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attn_core._ops.sparse_mla.api import sparse_mla
from attn_core._ops.sparse_mla.options import Fp8Output, KVPool
from attn_core.plugin.conformance import Inputs, require

# FlashMLA's limits, the tighter of prefill's and decode's: absolute, relative, and 1 - cosine similarity.
OUT_LIMITS, LSE_LIMITS = (8e-4, 2.01 / 128, 5e-6), (1e-6, 2.01 / 65536, 1e-7)


def judge(name: str, got: Tensor, exact: Tensor, limits: tuple[float, float, float]) -> None:
    require(got.shape == exact.shape, f"{name} has shape {tuple(got.shape)}, not {tuple(exact.shape)}")
    got, exact = got.double(), exact.double()
    finite = exact.isfinite()
    require((got[~finite] == exact[~finite]).all(), f"{name} differs where it should be infinite")
    got, exact = got[finite], exact[finite]
    error = (got - exact).abs()
    wrong = ~((error < limits[0]) | (error < limits[1] * (exact.abs() + 1e-6)))
    require(
        not wrong.any(), f"{name} has {wrong.sum()} wrong elements, such as {got[wrong][:3]} for {exact[wrong][:3]}"
    )
    distance = error.square().sum() / (got.square() + exact.square()).sum().clamp(min=1e-300)
    require(distance <= limits[2], f"{name} has a cosine distance of {distance:.3g}")


@dataclass(frozen=True)
class Pool:
    argument: KVPool
    rows: Tensor
    """[slots, D]: what the cache stands for, with zeros where it holds NaN."""
    times_seen: Tensor
    """[T, slots]."""


def _fp4_rows(inputs: Inputs, count: int) -> tuple[list[Tensor], Tensor]:
    codes = torch.randint(16, (count, 32, 16), generator=inputs.generator)
    scales = (torch.rand(count, 32, generator=inputs.generator) / 12).to(torch.float8_e4m3fn)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    meant = torch.cat([sizes, -sizes])[codes] * scales.float()[..., None]
    parts = [(codes[..., 0::2] + 16 * codes[..., 1::2]).flatten(1).byte(), scales.view(torch.uint8)]
    return [part.to(inputs.device) for part in parts], meant.flatten(1).bfloat16().to(inputs.device)


def _fp8_rows(inputs: Inputs, rows: Tensor, layout: str) -> tuple[list[Tensor], Tensor]:
    is_v32, coded = layout.startswith("v3.2"), 448 if layout == "v4" else 512
    blocks = rows[:, :coded].float().unflatten(1, (-1, 128 if is_v32 else 64 if layout == "v4" else 32))
    exponents = torch.randint(-8, -4, blocks.shape[:2], generator=inputs.generator).to(rows.device)
    scales = (exponents + (0.3 if is_v32 else 0)).exp2()
    codes = (blocks / scales[..., None]).to(torch.float8_e4m3fn)
    rotary = rows[:, coded:].bfloat16()
    meant = torch.cat([(codes.float() * scales[..., None]).flatten(1).bfloat16(), rotary], dim=1)

    codes, rotary = codes.flatten(1).view(torch.uint8), rotary.view(torch.uint8)
    if is_v32:
        return [codes, scales.view(torch.uint8), rotary], meant
    exponents = torch.nn.functional.pad(exponents + 127, (0, exponents.shape[1] % 2)).byte()
    return [torch.cat([codes, rotary], dim=1), exponents], meant


def _byte_pages(inputs: Inputs, rows: Tensor, unseen: Tensor, layout: str, page: int) -> tuple[Tensor, Tensor]:
    """A cache of rows like these, and the rows that it stands for. Unseen rows and padding are 0xff, a NaN."""
    parts, meant = _fp4_rows(inputs, len(rows)) if "fp4" in layout else _fp8_rows(inputs, rows, layout)
    if layout != "v4" and not layout.endswith("split"):
        parts = [torch.cat(parts, dim=1)]
    content = torch.cat([part.masked_fill(unseen[:, None], 255).view(len(rows) // page, -1) for part in parts], dim=1)
    padded = torch.nn.functional.pad(content, (0, 16 + -content.shape[1] % 16), value=255)
    return padded[:, : content.shape[1]].unflatten(1, (page, 1, -1)), meant


def make_pool(inputs: Inputs, indices: Tensor, lengths: Tensor | None, slots: int, layout: str, page: int) -> Pool:
    """`layout` is "flat", "paged", the name of a layout of 512 channels, or "fp8" for V4's or V3.2's, unnamed."""
    flat = indices.flatten(0, -2).long()
    counted = (flat >= 0) & (flat < slots)
    if lengths is not None:
        counted &= (
            torch.arange(flat.shape[1]) < lengths.flatten().repeat_interleave(len(flat) // lengths.numel())[:, None]
        )
    times = torch.zeros(len(flat), slots + 1).scatter_add_(1, flat.where(counted, slots), counted.float())[:, :slots]
    times = times.to(inputs.device)
    unseen = times.sum(0) == 0

    rows = inputs.normal(slots, inputs.dims["d_qk"]) / 10 + 0.02
    name = layout if layout.startswith("v") and rows.shape[1] == 512 else None
    if layout in ("flat", "paged"):
        cache = rows.masked_fill(unseen[:, None], torch.nan)
    else:
        cache, rows = _byte_pages(inputs, rows, unseen, name or ("v4" if rows.shape[1] == 512 else "v3.2"), page)
    if layout == "paged":
        room = cache.new_full((slots // page, page + 1, 1, cache.shape[1] + 8), torch.nan)
        cache = room[:, 1:, :, 8:].copy_(cache.view(-1, page, 1, cache.shape[1]))
    lengths = None if lengths is None else lengths.to(inputs.device)
    return Pool(KVPool(cache, indices.to(inputs.device), lengths, name), rows, times)


def _turned(x: Tensor, positions: Tensor, cos_sin: Tensor, sign: int) -> Tensor:
    cos, sin = cos_sin[positions.clamp(min=0)].double().chunk(2, dim=1)
    pairs = torch.view_as_complex(x[..., -cos_sin.shape[1] :].unflatten(2, (-1, 2)).contiguous())
    pairs = pairs * torch.complex(cos, sign * sin).where(positions[:, None] >= 0, 1)[:, None]
    return torch.cat([x[..., : -cos_sin.shape[1]], torch.view_as_real(pairs).flatten(2)], dim=2)


def _judge_fp8(fused: Fp8Output, exact: Tensor) -> None:
    blocks = _turned(exact, fused.positions.flatten(), fused.cos_sin, -1).unflatten(2, (-1, fused.block))
    exponents = fused.scales.reshape(len(exact), -1, 1) >> torch.arange(0, 32, 8, device=exact.device) & 255
    exponents = exponents.reshape(blocks.shape[:3])
    scales = (exponents.double() - 127).exp2()[..., None]
    codes = fused.values.view(torch.uint8).reshape(blocks.shape).view(torch.float8_e4m3fn).float()
    # e4m3 keeps three bits, and below 2**-6 has steps of 2**-9.
    allowed = blocks.abs() * (1 / 16 + OUT_LIMITS[1]) + scales * 2**-10 + OUT_LIMITS[0]
    require(((codes * scales - blocks).abs() <= allowed).all(), "fp8_out differs by more than its rounding")
    top, is_zero = codes.abs().amax(3), ~blocks.any(3)
    require((top[~is_zero] >= 224).all(), "fp8_out has a scale that is larger than needed")
    require((exponents[is_zero] == 85).all() and not top[is_zero].any(), "fp8_out is not 0 times 2**-42 for zeros")


@dataclass(frozen=True)
class MlaProblem:
    q: Tensor
    pools: list[Pool]
    options: Mapping[str, Any]

    def launch(self, backend: str | None, **changes: Any) -> Any:
        options = {**self.options, "return_lse": True, "return_max_logits": True, **changes}
        return sparse_mla(self.q, *(pool.argument for pool in self.pools), **options, backend=backend)

    def exact(self) -> tuple[Tensor, Tensor, Tensor]:
        """out, lse and the largest logits, with one row for each query."""
        q = self.q.double().flatten(0, -3)
        if rope := self.options.get("q_rope"):
            positions = rope.positions.flatten()
            norms = (q.square().mean(2, keepdim=True) + rope.eps).sqrt() if rope.norm else 1
            prepared = _turned(q / norms, positions, rope.cos_sin, 1)
            q = prepared.where(positions[:, None, None] >= 0, q)
        rows = torch.cat([*(pool.rows.double() for pool in self.pools), q.new_zeros(1, q.shape[2])])
        times = torch.cat([*(pool.times_seen for pool in self.pools), q.new_zeros(len(q), 1)], dim=1)[:, None]
        logits = (q @ rows.T * self.options.get("scale", q.shape[2] ** -0.5)).where(times > 0, -torch.inf)
        lse = (logits + times.log()).logsumexp(2)
        denominator = torch.logaddexp(lse, self.options["sink"].double()) if "sink" in self.options else lse
        weights = (times * (logits - denominator[..., None]).exp()).where(times > 0, 0)
        return weights @ rows[:, :512], lse, logits.amax(2)

    def check(self, backend: str) -> None:
        results, exact = self.launch(backend), self.exact()
        out, (lse, top) = results[0], (x.flatten(0, -2) for x in results[1:])
        if "out" in self.options:
            require(results[0] is self.options["out"], "the result is not the caller's out")
        if out is not None:
            judge("out", out := out.flatten(0, -3), exact[0], OUT_LIMITS)
            require(not out[exact[1] == -torch.inf].any(), "out is not exactly 0 where nothing is visible")
        limits = LSE_LIMITS
        if "q_rope" in self.options:  # a kernel rounds the rotated q once more, to as few as 8 bits
            limits = (2**-8 * float(exact[2].nan_to_num(neginf=0).abs().max()), limits[1], OUT_LIMITS[2])
        judge("lse", lse, exact[1], limits)
        judge("max_logits", top, exact[2], limits)
        if "fp8_out" in self.options:
            _judge_fp8(self.options["fp8_out"], exact[0])
        if signals := self.options.get("signals"):
            require(signals.o_ready.all() and not signals.status.any(), "o_ready is not raised, or a wait ran out")
        if self.options.get("batch_invariant"):
            alone = [replace(pool.argument, indices=pool.argument.indices[-1:]) for pool in self.pools]
            pools = [replace(pool, argument=each) for pool, each in zip(self.pools, alone, strict=True)]
            last = replace(self, q=self.q[-1:], pools=pools).launch(backend)
            require(all(map(torch.equal, last, (x[-1:] for x in results))), "a query's bits depend on the batch")
