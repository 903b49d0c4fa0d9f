"""Calls to `attention` on random tensors, for `attn tune` and `attn bench`."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from attn_core import Sequences, attention, explain
from attn_core.plugin import Race, checks, ranking


@dataclass(frozen=True)
class Shape:
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None = None
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    packed: bool = False
    lse: bool = False
    training: bool = False
    dtype: torch.dtype = torch.bfloat16

    def workload(self, device: torch.device) -> "Workload":
        return Workload(self, device)

    def __str__(self) -> str:
        parts = [f"{self.batch} x {self.queries} x {self.keys}", f"heads {self.heads}/{self.kv_heads}"]
        parts += [
            f"D {self.head_dim}" + (f"/{self.value_dim}" if self.value_dim else ""),
            checks.short_name(self.dtype),
        ]
        parts += [name for name in ("causal", "packed", "lse", "training") if getattr(self, name)]
        parts += [f"{name} {getattr(self, name)}" for name in ("window", "softcap", "dropout") if getattr(self, name)]
        return ", ".join(parts)


def _offsets(count: int, mean: int) -> list[int]:
    """Of sequences that are in turn half as long as the mean, and half as long again."""
    return [i * mean - (mean // 2 if i % 2 and i < count else 0) for i in range(count + 1)]


class Workload:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self.device, generator = shape, device, torch.Generator(device).manual_seed(0)
        value_dim = shape.value_dim or shape.head_dim
        sizes = [
            (shape.queries, shape.heads, shape.head_dim),
            (shape.keys, shape.kv_heads, shape.head_dim),
            (shape.keys, shape.kv_heads, value_dim),
            (shape.queries, shape.heads, value_dim),
        ]
        tensors = [
            torch.randn(shape.batch, *each, generator=generator, device=device).to(shape.dtype) for each in sizes
        ]
        *self.qkv, self.grad_out = (x.flatten(0, 1) if shape.packed else x for x in tensors)
        window = None if shape.window is None else (shape.window, shape.window)
        self.options: dict[str, Any] = {"causal": shape.causal, "window": window, "softcap": shape.softcap}
        self.options["return_lse"] = shape.lse
        self.offsets, self.sequences = [_offsets(shape.batch, mean) for mean in (shape.queries, shape.keys)], None
        if shape.packed:
            q_offsets, k_offsets = torch.tensor(self.offsets, dtype=torch.int32, device=device)
            longest = max(b - a for each in self.offsets for a, b in itertools.pairwise(each))
            self.sequences = Sequences(q_offsets=q_offsets, k_offsets=k_offsets, longest=longest)
        self.exact: list[torch.Tensor] = []

    def _results(self, qkv: list[torch.Tensor], grad_out: torch.Tensor, **options: Any) -> list[torch.Tensor]:
        leaves = [x.detach().requires_grad_(self.shape.training) for x in qkv]
        returned: Any = attention(leaves[0], leaves[1], leaves[2], **self.options, **options)
        out = returned[0] if self.shape.lse else returned
        return [out.detach(), *(torch.autograd.grad(out, leaves, grad_out) if self.shape.training else ())]

    def run(self, backend: str | None, dropout: float | None = None) -> list[torch.Tensor]:
        """out and, in training, the gradients."""
        dropout = self.shape.dropout if dropout is None else dropout
        return self._results(self.qkv, self.grad_out, sequences=self.sequences, dropout=dropout, backend=backend)

    def explain(self) -> ranking.Explanation:
        return explain(self.run, None)

    def _sample(self, x: torch.Tensor, of_keys: bool) -> torch.Tensor:
        """The last sequence, and the heads of the last key head."""
        last = x[self.offsets[of_keys][-2] :] if self.shape.packed else x[-1]
        return last[None, :, -1 if of_keys else -(self.shape.heads // self.shape.kv_heads) :].float()

    def error(self, name: str, results: list[torch.Tensor]) -> float:
        """The largest relative error on a sample. With dropout, the numbers of a call without it are compared."""
        if not all(x.isfinite().all() for x in results):
            return torch.inf
        if self.shape.dropout:
            results = self.run(self.explain().selected if name == CHOSEN else name, dropout=0.0)
        if not self.exact:
            qkv = [self._sample(x, i > 0) for i, x in enumerate(self.qkv)]
            self.exact = self._results(qkv, self._sample(self.grad_out, False), backend="reference")
        pairs = [(self._sample(x, i > 1), exact) for i, (x, exact) in enumerate(zip(results, self.exact, strict=True))]
        # With one key, dq and dk are 0.
        return max(
            float((x - exact).norm() / exact.norm().clamp(min=1e-3 * exact.numel() ** 0.5)) for x, exact in pairs
        )

    def race(self, *, with_choice: bool = False) -> Race:
        """Between the valid backends. On a GPU the reference cannot win, and may run for minutes."""
        explanation = self.explain()
        names = [each.name for each in explanation.candidates if each.supported]
        unfused = {"reference", "sdpa-math"} - {explanation.selected} if self.device.type == "cuda" else set()
        contenders = {name: partial(self.run, name) for name in names if name not in unfused}
        return Race(
            label=f"{self.shape}: {explanation.selected}" if with_choice else str(self.shape),
            contenders={CHOSEN: partial(self.run, None), **contenders} if with_choice else contenders,
            error=self.error,
            most_rounds=7,
        )


CHOSEN = "chosen"

_LLAMA = Shape(4, 2048, 2048, 32, 8, 128, causal=True)
_BERT = Shape(32, 512, 512, 12, 12, 64)
_GPT2 = Shape(16, 1024, 1024, 12, 12, 64, causal=True)
_GEMMA = Shape(2, 4096, 4096, 16, 8, 256, causal=True)
_BOTH_WAYS = (
    _LLAMA,
    replace(_LLAMA, batch=1, queries=8192, keys=8192),
    replace(_LLAMA, batch=16, queries=512, keys=512),
    replace(_LLAMA, batch=1, queries=8192, keys=8192, window=1024),
    replace(_LLAMA, batch=8, queries=1024, keys=1024, packed=True),
    _BERT,
    _GPT2,
    _GEMMA,
    Shape(2, 4096, 4096, 8, 8, 192, 128, causal=True),  # DeepSeek-V3
    Shape(64, 197, 197, 12, 12, 64, dtype=torch.float16),  # ViT
    Shape(1, 4608, 4608, 24, 24, 128),  # FLUX
    Shape(1, 16384, 512, 12, 12, 128),  # Wan's cross-attention
    Shape(8, 1024, 1024, 16, 16, 72),  # DiT
)
STANDARD = (
    *_BOTH_WAYS,
    *(replace(each, training=True) for each in _BOTH_WAYS),
    *(replace(each, training=True, dropout=0.1) for each in (_BERT, _GPT2, replace(_BERT, packed=True))),
    replace(_GEMMA, softcap=50.0),
    replace(_LLAMA, batch=1, queries=512, keys=8192),
    replace(_LLAMA, batch=1, queries=256, keys=256),
    Shape(1, 16384, 16384, 12, 12, 128),
    replace(_BERT, packed=True),
    *(
        replace(_LLAMA, batch=batch, queries=1, keys=keys)
        for batch, keys in ((1, 4096), (1, 65536), (16, 4096), (128, 1024))
    ),
    replace(_LLAMA, batch=16, queries=4, keys=4096),
    replace(_GPT2, batch=32, queries=1),
)
