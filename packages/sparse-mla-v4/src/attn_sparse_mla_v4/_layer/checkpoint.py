"""The released checkpoints' tensors, and how a layer stacks and shards them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from attn_core.plugin import caches, checks
from attn_sparse_mla_v4._layer.config import CSA, V4Config, groups_in_entry
from attn_sparse_mla_v4._ops.quantized import BLOCK, FP8, Quantized, by_block

# Each of a layer's matrices with its parts. All but the first are FP8 in the released checkpoints.
MATRICES = {
    "dense": (
        "compressor.wkv",
        "compressor.wgate",
        "indexer.compressor.wkv",
        "indexer.compressor.wgate",
        "indexer.weights_proj",
    ),
    "wq_a_and_wkv": ("wq_a", "wkv"),
    "wq_b": ("wq_b",),
    "index_wq_b": ("indexer.wq_b",),
    "wo_a": ("wo_a",),
    "wo_b": ("wo_b",),
}
VECTORS = {
    "q_gain": "q_norm.weight",
    "kv_gain": "kv_norm.weight",
    "sink": "attn_sink",
    "ape": "compressor.ape",
    "entry_gain": "compressor.norm.weight",
    "index_ape": "indexer.compressor.ape",
    "index_gain": "indexer.compressor.norm.weight",
}
# The axis along which a rank holds its share. The indexer is whole on each, since all heads use its selection.
SHARDED = {"wq_b.weight": 0, "attn_sink": 0, "wo_a.weight": 0, "wo_b.weight": 1}


def shapes(config: V4Config, layer: int) -> dict[str, tuple[int, ...]]:
    """Of a whole layer's tensors, by name."""
    size, ratio, projected = config.hidden_size, config.ratios[layer], config.o_groups * config.o_rank
    found = {
        "wq_a.weight": (config.q_rank, size),
        "q_norm.weight": (config.q_rank,),
        "wq_b.weight": (config.heads * config.head_dim, config.q_rank),
        "wkv.weight": (config.head_dim, size),
        "kv_norm.weight": (config.head_dim,),
        "attn_sink": (config.heads,),
        "wo_a.weight": (projected, config.heads // config.o_groups * config.head_dim),
        "wo_b.weight": (size, projected),
    }
    compressors = [("compressor", config.head_dim)] * bool(ratio) + [("indexer.compressor", config.index_dim)] * (
        ratio == CSA
    )
    for name, channels in compressors:
        width = groups_in_entry(ratio) * channels
        found |= {f"{name}.{part}.weight": (width, size) for part in ("wkv", "wgate")}
        found |= {f"{name}.ape": (ratio, width), f"{name}.norm.weight": (channels,)}
    if ratio == CSA:
        found["indexer.wq_b.weight"] = config.index_heads * config.index_dim, config.q_rank
        found["indexer.weights_proj.weight"] = config.index_heads, size
    return found


def read(tensors: Mapping[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor | Quantized:
    def taken(name: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]) -> Tensor:
        if name not in tensors:
            raise ValueError(f"tensors has no {name!r}; it takes one of shape {shape}")
        checks.check_tensor(f"tensors[{name!r}]", tensor := tensors[name], dtypes, None)
        checks.check_shape(f"tensors[{name!r}]", tensor, shape, "that of the config")
        return tensor

    weight = taken(name, (*checks.FLOATS, *[FP8] * name.endswith(".weight") * (len(shape) == 2)), shape)
    if weight.dtype != FP8:
        return weight
    blocks = tuple(-(-size // BLOCK) for size in shape)
    scales = taken(name.removesuffix("weight") + "scale", (torch.float8_e8m0fnu, torch.uint8, torch.float32), blocks)
    return Quantized(weight, scales if scales.dtype == torch.float32 else caches.scale_of(scales.view(torch.uint8)))


def as_floats(tensor: Tensor | Quantized) -> tuple[Tensor]:
    if isinstance(tensor, Tensor):
        return (tensor,)
    rows, columns = tensor.values.shape
    return (
        tensor.values.float() * tensor.scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns],
    )


def as_fp8(tensor: Tensor | Quantized) -> tuple[Tensor, Tensor]:
    """The bytes of the codes, and the bits of the scales."""
    weight = by_block(tensor) if isinstance(tensor, Tensor) else tensor
    return weight.values.view(torch.uint8), weight.scales.view(torch.int32)


def random_checkpoint(config: V4Config, layer: int, device: torch.device, *, fp8: bool = True) -> dict[str, Tensor]:
    """One layer in the released form, for demos, benchmarks and tests."""
    tensors, generator = {}, torch.Generator(device).manual_seed(layer)
    for name, shape in shapes(config, layer).items():
        key, noise = f"layers.{layer}.attn.{name}", torch.randn(shape, generator=generator, device=device)
        if name in VECTORS.values():
            tensors[key] = 1 + noise / 4
        elif fp8 and name.removesuffix(".weight") not in MATRICES["dense"]:
            weight = by_block(noise * shape[1] ** -0.5)
            tensors[key], tensors[key.removesuffix("weight") + "scale"] = weight.values, weight.scales
        else:
            tensors[key] = (noise * shape[1] ** -0.5).bfloat16()
    return tensors
