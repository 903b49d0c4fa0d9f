"""The layer as a module, with the released checkpoints' names."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from attn_core._errors import short_name
from attn_core._ops import checks
from attn_core._ops.sparse_mla import layouts
from attn_core._ops.sparse_mla.arguments import check_shape
from attn_sparse_mla_v4.layer.config import CSA, V4Config, groups_in_entry
from attn_sparse_mla_v4.layer.state import Batch, V4State
from attn_sparse_mla_v4.layer.steps import CompressorWeights, IndexerWeights, LayerWeights, Step

_SCALE_BLOCK = 128
# The axis along which a rank holds its share. The indexer is whole on each, since all heads use its selection.
_SHARDED = {"wq_b.weight": 0, "attn_sink": 0, "wo_a.weight": 0, "wo_b.weight": 1}


def _linear(inputs: int, outputs: int, dtype: torch.dtype) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, dtype=dtype)


class _Compressor(nn.Module):
    def __init__(self, hidden_size: int, ratio: int, channels: int, dtype: torch.dtype) -> None:
        super().__init__()
        width = groups_in_entry(ratio) * channels
        self.wkv, self.wgate = _linear(hidden_size, width, dtype), _linear(hidden_size, width, dtype)
        self.ape, self.norm = nn.Parameter(torch.zeros(ratio, width)), nn.RMSNorm(channels)

    def weights(self) -> CompressorWeights:
        return CompressorWeights(self.wkv, self.wgate, self.ape, self.norm.weight)


class _Indexer(nn.Module):
    def __init__(self, config: V4Config, dtype: torch.dtype) -> None:
        super().__init__()
        self.compressor = _Compressor(config.hidden_size, CSA, config.index_dim, dtype)
        self.wq_b = _linear(config.q_rank, config.index_heads * config.index_dim, dtype)
        self.weights_proj = _linear(config.hidden_size, config.index_heads, dtype)

    def weights(self) -> IndexerWeights:
        return IndexerWeights(self.compressor.weights(), self.wq_b, self.weights_proj)


class V4Attention(nn.Module):
    """Layer number `layer` of a model. With a `group`, each rank has some heads, and all return the whole sum."""

    def __init__(
        self, config: V4Config, layer: int, *, dtype: torch.dtype = torch.bfloat16,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:  # fmt: skip
        super().__init__()
        if not checks.is_int(layer) or not 0 <= layer < len(config.ratios):
            raise ValueError(f"layer is {layer!r}; it takes 0 to {len(config.ratios) - 1}")
        self._rank, self._ranks = (0, 1) if group is None else (group.rank(), group.size())
        if config.o_groups % self._ranks:
            raise ValueError(f"group has {self._ranks} ranks; it takes a divisor of the {config.o_groups} o_groups")
        self.config, self.layer, self._group, ratio = config, layer, group, config.ratios[layer]
        heads, projected = config.heads // self._ranks, config.o_groups // self._ranks * config.o_rank
        self.wq_a, self.q_norm = _linear(config.hidden_size, config.q_rank, dtype), nn.RMSNorm(config.q_rank)
        self.wkv, self.kv_norm = _linear(config.hidden_size, config.head_dim, dtype), nn.RMSNorm(config.head_dim)
        self.wq_b = _linear(config.q_rank, heads * config.head_dim, dtype)
        self.attn_sink = nn.Parameter(torch.zeros(heads))
        self.wo_a = _linear(config.heads // config.o_groups * config.head_dim, projected, dtype)
        self.wo_b = _linear(projected, config.hidden_size, dtype)
        self.compressor = _Compressor(config.hidden_size, ratio, config.head_dim, dtype) if ratio else None
        self.indexer = _Indexer(config, dtype) if ratio == CSA else None
        self.requires_grad_(False)

    def load_checkpoint(self, tensors: Mapping[str, Tensor], prefix: str | None = None) -> None:
        """Takes this rank's share of a whole checkpoint. An e4m3 weight is widened, with its blocks' scales."""
        prefix = f"layers.{self.layer}.attn." if prefix is None else prefix
        loaded = {}
        for name, parameter in self.state_dict().items():
            shape, axis = list(parameter.shape), _SHARDED.get(name)
            if axis is not None:
                shape[axis] *= self._ranks
            whole = _widened(tensors, prefix + name, tuple(shape))
            loaded[name] = whole if axis is None else whole.chunk(self._ranks, axis)[self._rank]
        self.load_state_dict(loaded)

    def forward(self, x: Tensor, state: V4State, batch: Batch) -> Tensor:
        """x is [T, hidden_size]: the tokens of `batch = state.advance(...)`, after the layer's input norm."""
        if state.config != self.config:
            raise ValueError(f"state is of {state.config}; it takes one of the layer's {self.config}")
        checks.check_tensor("x", x, (state.dtype,), None)
        check_shape("x", x, (len(batch.positions), self.config.hidden_size), "a row for each token of the batch")
        weight = self.wq_a.weight
        if x.dtype != weight.dtype or not x.device == weight.device == batch.positions.device:
            raise ValueError(
                f"x is {short_name(x.dtype)} on {x.device}; it must match the layer, {short_name(weight.dtype)} on "
                f"{weight.device}, and the state, on {batch.positions.device}"
            )
        weights = LayerWeights(
            self.wq_a, self.q_norm.weight, self.wq_b, self.wkv, self.kv_norm.weight, self.attn_sink, self._by_group,
            self.wo_b, self.compressor.weights() if self.compressor else None,
            self.indexer.weights() if self.indexer else None,
        )  # fmt: skip
        out = Step(state, self.layer, batch).run(x, weights)
        if self._group is not None:
            dist.all_reduce(out, group=self._group)
        return out

    def _by_group(self, x: Tensor) -> Tensor:
        return torch.einsum("tgc,grc->tgr", x, self.wo_a.weight.unflatten(0, (x.shape[1], -1)))


def _widened(tensors: Mapping[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    def taken(name: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]) -> Tensor:
        if name not in tensors:
            raise ValueError(f"tensors has no {name!r}; it takes one of shape {shape}")
        checks.check_tensor(f"tensors[{name!r}]", tensor := tensors[name], dtypes, None)
        check_shape(f"tensors[{name!r}]", tensor, shape, "that of the config")
        return tensor

    weight = taken(name, (*checks.FLOATS, *[torch.float8_e4m3fn] * name.endswith(".weight") * (len(shape) == 2)), shape)
    if weight.dtype != torch.float8_e4m3fn:
        return weight
    blocks = tuple(-(-size // _SCALE_BLOCK) for size in shape)
    scales = taken(name.removesuffix("weight") + "scale", (torch.float8_e8m0fnu, torch.uint8, torch.float32), blocks)
    if scales.dtype != torch.float32:
        scales = layouts.scale_of(scales.view(torch.uint8))
    return (
        weight.float()
        * scales.repeat_interleave(_SCALE_BLOCK, 0).repeat_interleave(_SCALE_BLOCK, 1)[: shape[0], : shape[1]]
    )
