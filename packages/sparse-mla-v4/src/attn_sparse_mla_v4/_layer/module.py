"""The layer as a module."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear

from attn_core.plugin import caches, checks, without_backward
from attn_sparse_mla_v4._layer import checkpoint, plain_gemms, replays, steps
from attn_sparse_mla_v4._layer.checkpoint import MATRICES, SHARDED, VECTORS
from attn_sparse_mla_v4._layer.config import V4Config, check_config
from attn_sparse_mla_v4._layer.projections import (
    FloatProjections,
    Fp8Projections,
    LayerWeights,
    Projections,
)
from attn_sparse_mla_v4._layer.state import V4State, check_state
from attn_sparse_mla_v4._ops.gemm.stages import linear_in_fp32
from attn_sparse_mla_v4._ops.quantized import BLOCK, FP8, Quantized, scales_by_row


class V4Attention(nn.Module):
    """One attention layer of a DeepSeek-V4 model, for inference. Call `load_checkpoint` before it is used.

    Args:
        config: The model's.
        layer: Its number, which decides whether it is a sliding, a CSA or an HCA layer.
        fp8: The large projections are FP8 GEMMs, as in the released models. Otherwise they are in `dtype`.
        group: Each of its ranks has some of the heads, and all return the whole sum.
        dtype: Of the input and output.
        device: Where the weights are.
    """

    def __init__(
        self,
        config: V4Config,
        layer: int,
        *,
        fp8: bool = True,
        group: "dist.ProcessGroup | None" = None,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__()
        check_config(config, dtype)
        if not checks.is_int(layer) or not 0 <= layer < len(config.ratios):
            raise ValueError(f"layer is {layer!r}; it takes 0 to {len(config.ratios) - 1}")
        checks.check_flag("fp8", fp8)
        sizes = config.hidden_size, config.q_rank, config.o_rank, config.index_heads * config.index_dim
        if fp8 and (config.head_dim != caches.VALUE_DIM or any(size % BLOCK for size in sizes)):
            raise ValueError(
                f"fp8 is True, which takes a head_dim of {caches.VALUE_DIM}, and multiples of {BLOCK} as "
                f"hidden_size, q_rank, o_rank and the indexer's width; "
                f"the config has {config.head_dim} and {sizes}"
            )
        self._rank, self._ranks = (0, 1) if group is None else (group.rank(), group.size())
        if config.o_groups % self._ranks:
            raise ValueError(f"group has {self._ranks} ranks; it takes a divisor of the {config.o_groups} o_groups")
        self.config, self.layer, self._fp8, self._group = config, layer, fp8, group
        self._shapes = checkpoint.shapes(config, layer)

        # Codes and scales are kept as integers, which a cast of the module leaves alone.
        zeros = partial(torch.zeros, device=device)
        for name, parts in self._parts().items():
            mine = [self._share(part, torch.empty(self._shapes[part], device="meta")) for part in parts]
            shape = sum(map(len, mine)), *mine[0].shape[1:]
            if self._is_fp8(name):
                self.register_buffer(name, zeros(shape, dtype=torch.uint8))
                self.register_buffer(f"{name}_scales", zeros(shape[0] // BLOCK, shape[1] // BLOCK, dtype=torch.int32))
            else:
                self.register_buffer(name, zeros(shape, dtype=dtype if name in MATRICES else torch.float32))
        self._unloaded, self._is_plain = list(self._buffers), False
        self._prepare()

    def _prepare(self) -> None:
        """Keeps each FP8 matrix also in the form that the device's GEMMs need, if that is another."""
        device = self.get_buffer("sink").device
        self._is_plain = self._fp8 and plain_gemms.are_needed(device)
        prefers_rows = plain_gemms.has_scaling_tensor_cores(device)
        for name in filter(self._is_fp8, self._parts()):
            weight = self._quantized(name)
            plain = plain_gemms.prepare(weight, name == "wo_a") if self._is_plain else (None, None)
            # `root_fusion` takes the first matrix by block, and a row's bits must not depend on which step has it.
            is_by_row = name != "wq_a_and_wkv" and prefers_rows
            self._derive(f"{name}_plain", plain[0])
            self._derive(f"{name}_plain_scales", plain[1])
            self._derive(f"{name}_row_scales", scales_by_row(weight.scales) if is_by_row else None)

    def _derive(self, name: str, new: Tensor | None) -> None:
        """In the old buffer if it can, since a captured graph reads that."""
        old = self._buffers.get(name)
        if old is None or new is None or (old.device, old.dtype, old.shape) != (new.device, new.dtype, new.shape):
            self.register_buffer(name, new, persistent=False)
        else:
            old.copy_(new)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "V4Attention":
        super()._apply(fn, recurse)
        self._prepare()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *others)
        shapes = {name: getattr(state_dict.get(prefix + name), "shape", None) for name in self._unloaded}
        self._unloaded = [name for name, shape in shapes.items() if shape != self.get_buffer(name).shape]
        self._prepare()

    def _parts(self) -> dict[str, list[str]]:
        """Each buffer with the checkpoint's tensors that are stacked in it."""
        every = {name: [f"{part}.weight" for part in parts] for name, parts in MATRICES.items()}
        every |= {name: [part] for name, part in VECTORS.items()}
        return {name: mine for name, parts in every.items() if (mine := [x for x in parts if x in self._shapes])}

    def _is_fp8(self, name: str) -> bool:
        return self._fp8 and name in MATRICES and name != "dense"

    def _share(self, name: str, whole: Tensor) -> Tensor:
        return whole.chunk(self._ranks, SHARDED[name])[self._rank] if name in SHARDED else whole

    def load_checkpoint(self, tensors: Mapping[str, Tensor], prefix: str | None = None) -> None:
        """Takes this rank's share of a whole checkpoint with the released names. If it raises, nothing has changed.

        Args:
            tensors: A matrix is floats, or e4m3 with a `.scale` for each block of 128 x 128. It is converted as needed.
            prefix: Of this layer's names; by default "layers.N.attn.".
        """
        prefix, loaded = f"layers.{self.layer}.attn." if prefix is None else prefix, {}
        for name, parts in self._parts().items():
            convert = checkpoint.as_fp8 if self._is_fp8(name) else checkpoint.as_floats
            converted = [convert(checkpoint.read(tensors, prefix + part, self._shapes[part])) for part in parts]
            for key, pieces in zip((name, f"{name}_scales"), zip(*converted, strict=True), strict=False):
                loaded[key] = torch.cat([self._share(*each) for each in zip(parts, pieces, strict=True)])
        self.load_state_dict(loaded)

    def forward(self, x: Tensor, state: V4State) -> Tensor:
        """x is [T, hidden_size]: the tokens of the latest `state.advance`, after the layer's input norm."""
        check_state(state)
        if state.config != self.config:
            raise ValueError(f"state is of {state.config}; it takes one of the layer's {self.config}")
        positions = state._current().plan.positions
        checks.check_tensor("x", x, (state._dtype,), None)
        checks.check_shape("x", x, (len(positions), self.config.hidden_size), "a row for each token of the step")
        checks.check_rows_are_aligned("x", x)
        for weight in (self.get_buffer(name) for name in MATRICES if name in self._buffers):
            if (
                weight.is_floating_point() and weight.dtype != x.dtype
            ) or not x.device == weight.device == positions.device:
                raise ValueError(
                    f"x is {checks.short_name(x.dtype)} on {x.device}; it must match the layer, "
                    f"{checks.short_name(weight.dtype)} on {weight.device}, and the state, on {positions.device}"
                )
        if self._unloaded:
            raise ValueError(
                f"layer {self.layer} has no weights for {', '.join(self._unloaded)}; call its load_checkpoint() first"
            )
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            work: Callable[[Tensor], Tensor] = partial(self._compute, state)
            if replays.applies(state, x):
                weights = [(each.data_ptr(), each.shape, each.dtype) for each in self.buffers()]
                work = partial(replays.run, state, self.layer, tuple(weights), work)
            out = steps.serve(state, self.layer, work, x)
        if self._group is not None:
            dist.all_reduce(out, group=self._group)
        return without_backward("V4Attention", out, x)

    def _compute(self, state: V4State, x: Tensor) -> Tensor:
        return steps.Step(state, self.layer, self._weights()).compute(x)

    def _weights(self) -> LayerWeights:
        q_gain, kv_gain, sink, *rest = (self.get_buffer(name).float() for name in VECTORS if name in self._buffers)
        compressors = list(zip(rest[::2], rest[1::2], strict=True))
        has_root = self._fp8 and not self._is_plain and len(compressors) == 2 and self.config.index_heads % 8 == 0
        root = (self._quantized("wq_a_and_wkv"), self.get_buffer("dense")) if has_root else None
        dense = partial(self._split, "dense", lambda x: linear_in_fp32(x, self.get_buffer("dense")))
        return LayerWeights(self._projections(), dense, q_gain, kv_gain, sink, compressors, root)

    def _projections(self) -> Projections:
        if self._fp8 and not self._is_plain:
            return Fp8Projections(self._fastest)
        stem, wq_b, index_wq_b, wo_b = (
            partial(self._linear, x) for x in ("wq_a_and_wkv", "wq_b", "index_wq_b", "wo_b")
        )
        return FloatProjections(partial(self._split, "wq_a_and_wkv", stem), wq_b, index_wq_b, self._by_group, wo_b)

    def _quantized(self, name: str) -> Quantized:
        return Quantized(self.get_buffer(name).view(FP8), self.get_buffer(f"{name}_scales").view(torch.float32))

    def _fastest(self, name: str) -> Quantized:
        weight, by_row = self._quantized(name), self._buffers[f"{name}_row_scales"]
        return weight if by_row is None else Quantized(weight.values, by_row)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        if self._is_plain:
            return plain_gemms.linear(x, self.get_buffer(f"{name}_plain"), self.get_buffer(f"{name}_plain_scales"))
        return linear(x, self.get_buffer(name))

    def _split(self, name: str, product: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, ...]:
        parts = (f"{part}.weight" for part in MATRICES[name])
        widths = [self._shapes[part][0] for part in parts if part in self._shapes]
        return product(x).split(widths, dim=1)

    def _by_group(self, x: Tensor) -> Tensor:
        weight = (
            plain_gemms.widened(self.get_buffer("wo_a_plain"), x.dtype) if self._is_plain else self.get_buffer("wo_a")
        )
        return torch.einsum("tgc,grc->tgr", x, weight.unflatten(0, (x.shape[1], -1)))
