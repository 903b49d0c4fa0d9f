"""What the implementations receive. Each writes to the fields that are marked `Out`, and returns nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import Description, Out, OutRows, Rows, checks
from attn_sparse_mla_v4._ops import checker, quantized
from attn_sparse_mla_v4._ops.cache.args import is_other_than_bf16
from attn_sparse_mla_v4._ops.quantize.args import WIDEST_NORM


class LinearArgs(NamedTuple):
    x: Rows
    x_scales: Tensor
    weight: Rows
    weight_scales: Tensor
    out: OutRows
    q_ready: Out | None = None
    rows_per_flag: int = 1
    max_sms: int = 0

    def describe(self) -> Description:
        return Description("fp8_linear", (self.out,))


class Stem(NamedTuple):
    """What both fusions begin with: from x to the normalised latent and key."""

    x: Rows
    weight: Rows
    weight_scales: Tensor
    q_gain: Rows
    kv_gain: Rows
    positions: Tensor
    cos_sin: Rows
    latent: OutRows
    latent_scales: Out
    keys: OutRows
    eps: float

    def described(self, op: str, dims: dict[str, int], features: dict[str, bool]) -> Description:
        own = {"key_dim": self.kv_gain.shape[0], "rope_dim": self.cos_sin.shape[1]}
        return Description(
            op, (self.x,), {**own, **dims}, {"norm_above_2048": self.q_gain.shape[0] > WIDEST_NORM, **features}
        )

    def workspace(self) -> tuple[quantized.Quantized, Tensor]:
        return quantized.allocate(self.x, self.x.shape), self.x.new_empty(len(self.x), len(self.weight))


class FrontendArgs(NamedTuple):
    stem: Stem
    wq_b: Rows
    wq_b_scales: Tensor
    q: OutRows

    def describe(self) -> Description:
        return self.stem.described("frontend", {}, {})


class RootArgs(NamedTuple):
    stem: Stem
    unquantized: OutRows
    index_weight: Rows
    index_rows: OutRows | None
    unrounded_rows: OutRows
    state: OutRows
    ape: Rows
    gain: Rows
    block_table: Tensor
    cache: OutRows
    sequences: Tensor
    entry_slots: Tensor
    state_slots: Tensor
    index_eps: float
    hadamard: bool

    def describe(self) -> Description:
        features = {"plain_cache_not_bf16": is_other_than_bf16(self.cache)}
        return self.stem.described("root_fusion", {"index_dim": self.gain.shape[0]}, features)


def checked_stem(
    x: Tensor,
    stacked: quantized.Quantized,
    q_gain: Tensor,
    kv_gain: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    eps: float,
    latent: quantized.Quantized | None,
    keys: Tensor | None,
) -> tuple[checker.Arguments, Stem]:
    checked = checker.Arguments("x", x, checks.FLOATS)
    tokens, channels = checked.rows("x", x, x.dtype, ("T", "D")).shape
    quantized.check_channels("x", x)
    quantized.check_weight(checked, "stacked", stacked, channels)
    q_gain = checked.packed("q_gain", q_gain, torch.float32, ("Rq",))
    quantized.check_channels("q_gain", q_gain)
    kv_gain = checked.packed("kv_gain", kv_gain, torch.float32, (len(stacked.values) - len(q_gain),))
    positions = checked.packed("positions", positions, torch.int64, (tokens,))
    checked.rotation(positions, cos_sin, tokens, len(kv_gain))
    checks.check_number("eps", eps)
    latent = quantized.checked_out(checked, "out[0]", latent, x, (tokens, len(q_gain)))
    keys = checked.out("out[1]", keys, x.dtype, (tokens, len(kv_gain)))
    return checked, Stem(
        x,
        stacked.values,
        stacked.scales,
        q_gain,
        kv_gain,
        positions,
        cos_sin,
        latent.values,
        latent.scales,
        keys,
        float(eps),
    )
