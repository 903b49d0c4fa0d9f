"""A layer's matrices, in the model's dtype or in FP8, with the steps that depend on which."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from attn_core import Fp8Output, QueryRope
from attn_core.plugin import caches
from attn_sparse_mla_v4._ops.gemm.api import fp8_linear
from attn_sparse_mla_v4._ops.quantize.api import quantize
from attn_sparse_mla_v4._ops.quantized import Quantized

Projection = Callable[[Tensor], Tensor]
Several = Callable[[Tensor], Sequence[Tensor]]
Attend = Callable[..., Any]


class Projections(Protocol):
    def stem(self, x: Tensor, q_gain: Tensor, eps: float) -> tuple[Any, Tensor]:
        """The normalised latent, and the raw keys."""

    def index_queries(self, latent: Any, dtype: torch.dtype) -> Tensor: ...

    def queries(self, latent: Any, dtype: torch.dtype) -> Tensor: ...

    def output(self, attend: Attend, q: Tensor, rope: QueryRope, groups: int) -> Tensor:
        """`attend` is `sparse_mla`, with all its arguments but those about the output."""


class FloatProjections(NamedTuple):
    wq_a_and_wkv: Several
    wq_b: Projection
    index_wq_b: Projection
    wo_a: Projection
    """Takes [T, groups, channels]."""
    wo_b: Projection

    def stem(self, x: Tensor, q_gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        latent, keys = self.wq_a_and_wkv(x)
        return torch.nn.functional.rms_norm(latent.float(), q_gain.shape, q_gain, eps).to(x.dtype), keys

    def index_queries(self, latent: Tensor, dtype: torch.dtype) -> Tensor:
        return self.index_wq_b(latent)

    def queries(self, latent: Tensor, dtype: torch.dtype) -> Tensor:
        return self.wq_b(latent)

    def output(self, attend: Attend, q: Tensor, rope: QueryRope, groups: int) -> Tensor:
        out = attend()
        rotary = out[..., -rope.cos_sin.shape[1] :]
        rotary.copy_(caches.rotated(rotary.float(), rope.positions, rope.cos_sin, inverse=True))
        return self.wo_b(self.wo_a(out.view(len(q), groups, -1)).flatten(1))


class Fp8Projections(NamedTuple):
    weight: Callable[[str], Quantized]
    """By the names of `FloatProjections`' fields."""

    def _gemm(self, x: Quantized, name: str, dtype: torch.dtype) -> Tensor:
        weight, (*lead, _) = self.weight(name), x.values.shape
        columns = len(weight.values) // (lead[1] if len(lead) == 2 else 1)
        return fp8_linear(x, weight, out=x.values.new_empty(*lead, columns, dtype=dtype))

    def stem(self, x: Tensor, q_gain: Tensor, eps: float) -> tuple[Quantized, Tensor]:
        latent, keys = self._gemm(quantize(x), "wq_a_and_wkv", x.dtype).tensor_split([len(q_gain)], dim=1)
        return quantize(latent, gain=q_gain, eps=eps), keys

    def index_queries(self, latent: Quantized, dtype: torch.dtype) -> Tensor:
        return self._gemm(latent, "index_wq_b", dtype)

    def queries(self, latent: Quantized, dtype: torch.dtype) -> Tensor:
        return self._gemm(latent, "wq_b", dtype)

    def output(self, attend: Attend, q: Tensor, rope: QueryRope, groups: int) -> Tensor:
        out = Fp8Output.allocate(q, groups, rope.positions, rope.cos_sin)
        attend(fp8_out=out)
        by_group = self._gemm(Quantized(out.values, out.scales), "wo_a", q.dtype)
        return self._gemm(quantize(by_group.flatten(1)), "wo_b", q.dtype)


class LayerWeights(NamedTuple):
    projections: Projections
    dense: Several
    """In fp32: each compressor's values and gates, and then the indexer's weights."""
    q_gain: Tensor
    kv_gain: Tensor
    sink: Tensor
    compressors: Sequence[tuple[Tensor, Tensor]]
    """The `ape` and gain of attention's, and then of the indexer's."""
    root: tuple[Quantized, Tensor] | None = None
    """Where `root_fusion` applies: wq_a on wkv, and the matrix behind `dense`."""
