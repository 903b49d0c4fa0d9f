"""What both fusions begin with: from x to the normalised latent and key."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_core._ops import checks
from attn_core._ops.sparse_mla.arguments import check_number
from attn_sparse_mla_v4.backends import schedule
from attn_sparse_mla_v4.stages import quantized
from attn_sparse_mla_v4.stages.arguments import Arguments
from attn_sparse_mla_v4.stages.products import linear
from attn_sparse_mla_v4.stages.quantized import Quantized
from attn_sparse_mla_v4.stages.registration import call_image
from attn_sparse_mla_v4.stages.rows import quantize
from attn_sparse_mla_v4.stages.rows.transform import transformed

WRITTEN = ("latent", "latent_scales", "keys")
ALIGNED = ("x", "weight", "q_gain", "kv_gain", "cos_sin", "latent", "keys")
DIMS, FEATURES = {"key_dim": 512, "rope_dim": 64}, ("norm_above_2048",)
_PHASES = 4


class Stem(NamedTuple):
    """The first arguments of both launchers."""

    x: Tensor
    weight: Tensor
    weight_scales: Tensor
    q_gain: Tensor
    kv_gain: Tensor
    positions: Tensor
    cos_sin: Tensor
    latent: Tensor
    latent_scales: Tensor
    keys: Tensor
    eps: float

    @property
    def dims(self) -> tuple[int, int]:
        return len(self.kv_gain), self.cos_sin.shape[1]

    @property
    def is_wide(self) -> bool:
        return len(self.q_gain) > quantize.WIDEST_NORM

    def workspace(self) -> tuple[Quantized, Tensor]:
        return quantized.allocate(self.x, self.x.shape), self.x.new_empty(len(self.x), len(self.weight))

    def reference(self, unquantized: Tensor | None) -> None:
        x, stacked = self.workspace()
        quantize.reference(self.x, None, None, None, x.values, x.scales, None, 0)
        linear.product(x.values, x.scales, self.weight, self.weight_scales, stacked)
        latent, keys = stacked.split([len(self.q_gain), len(self.kv_gain)], dim=1)
        quantize.reference(latent, self.q_gain, None, None, self.latent, self.latent_scales, unquantized, self.eps)
        self.keys.copy_(transformed(keys, self.kv_gain, self.eps, self.positions, self.cos_sin, False))


def launch(function: str, *arguments: Any) -> None:
    stem, rest = Stem(*arguments[: len(Stem._fields)]), arguments[len(Stem._fields) :]
    (x, stacked), counters = stem.workspace(), stem.x.new_empty(_PHASES, dtype=torch.int32)
    sms = schedule.multiprocessors(stem.x.device)
    call_image(function, *stem[:-1], x.values, x.scales, stacked, counters, stem.eps, sms, *rest)


def checked_stem(
    x: Tensor, stacked: Quantized, q_gain: Tensor, kv_gain: Tensor, positions: Tensor, cos_sin: Tensor, eps: float,
    latent: Quantized | None, keys: Tensor | None,
) -> tuple[Arguments, Stem]:  # fmt: skip
    checked = Arguments("x", x, checks.FLOATS)
    tokens, channels = checked.rows("x", x, x.dtype, ("T", "D")).shape
    quantized.check_channels("x", x)
    quantized.check_weight(checked, "stacked", stacked, channels)
    q_gain = checked.packed("q_gain", q_gain, torch.float32, ("Rq",))
    quantized.check_channels("q_gain", q_gain)
    kv_gain = checked.packed("kv_gain", kv_gain, torch.float32, (len(stacked.values) - len(q_gain),))
    positions = checked.packed("positions", positions, torch.int64, (tokens,))
    checked.rotation(positions, cos_sin, tokens, len(kv_gain))
    check_number("eps", eps)
    latent = quantized.checked_out(checked, "out[0]", latent, x, (tokens, len(q_gain)))
    keys = checked.out("out[1]", keys, x.dtype, (tokens, len(kv_gain)))
    return checked, Stem(
        x, stacked.values, stacked.scales, q_gain, kv_gain, positions, cos_sin, latent.values, latent.scales, keys,
        float(eps),
    )  # fmt: skip
