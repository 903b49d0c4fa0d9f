"""The description of a call, and the switches."""

import os
from dataclasses import dataclass, field
from typing import Any

import torch

from attn_core.plugin import Device, checks, default_device, device_facts

_CHOICES = {
    "attn_mask_type": (
        "no_mask",
        "padding",
        "causal",
        "padding_causal",
        "causal_bottom_right",
        "padding_causal_bottom_right",
        "arbitrary",
    ),
    "core_attention_bias_type": ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi"),
    "softmax_type": ("vanilla", "off-by-one", "learnable"),
}
_SIZES = ("batch_size", "num_heads", "num_gqa_groups", "max_seqlen_q", "max_seqlen_kv", "head_dim_qk", "head_dim_v")
_FORMATS = ("sbhd", "bshd", "thd")


@dataclass
class AttentionParams:
    """TransformerEngine's fields and defaults."""

    qkv_type: Any = torch.Tensor
    qkv_dtype: torch.dtype = torch.bfloat16
    qkv_layout: str = "sbh3d"
    batch_size: int = 1
    num_heads: int = 16
    num_gqa_groups: int = 16
    max_seqlen_q: int = 128
    max_seqlen_kv: int = 128
    head_dim_qk: int = 64
    head_dim_v: int = 64
    attn_mask_type: str = "no_mask"
    window_size: tuple[int, int] | None = None
    bottom_right_diagonal: bool = True
    alibi_slopes_shape: Any = None
    core_attention_bias_type: str = "no_bias"
    core_attention_bias_shape: Any = None
    core_attention_bias_requires_grad: bool = True
    pad_between_seqs: bool = False
    attention_dropout: float = 0.0
    context_parallel: bool = False
    cp_comm_type: str = "p2p"
    cp_size: int = 1
    # TransformerEngine's layer fills it in by this rule. The choice itself reads only the field.
    deterministic: bool = field(
        default_factory=lambda: (
            not switch("NVTE_ALLOW_NONDETERMINISTIC_ALGO") or torch.are_deterministic_algorithms_enabled()
        )
    )
    is_training: bool = True
    fp8: bool = False
    fp8_meta: dict[str, Any] | None = None
    inference_params: Any = None
    softmax_type: str = "vanilla"
    return_max_logit: bool = False
    cuda_graph: bool = False
    num_splits: int = 1
    fp8_output: bool = False
    checkpoint_core_attention: bool = False
    has_score_mod: bool = False
    has_score_mod_bprop: bool = False
    softcap: float = 0.0
    nominal_dtype: torch.dtype | None = None
    num_tokens_q: int = 0
    num_tokens_kv: int = 0
    cp_size_a2a: int = 1
    softmax_scale: float = 1.0
    device: torch.device | None = None
    requires_backward: bool = True


def formats_of(layout: str) -> list[str]:
    """Of q, and of k and v where they are apart: "thd" for "t3hd", and so on."""
    return ["".join(filter(str.isalpha, part)) for part in layout.removeprefix("paged_kv_").split("_")]


def device_of(params: AttentionParams) -> Device:
    place = torch.device(getattr(params, "device", None) or default_device())
    return device_facts(torch.empty(0, device=place).device if place.type == "cuda" and place.index is None else place)


def check(params: AttentionParams) -> None:
    if not hasattr(params, "qkv_layout"):
        raise TypeError(f"attention_params is {params!r}; it takes an AttentionParams")
    if not isinstance(params.qkv_layout, str) or not set(formats_of(params.qkv_layout)) <= set(_FORMATS):
        raise ValueError(f"qkv_layout is {params.qkv_layout!r}; it takes one such as sbh3d, bshd_bs2hd or thd_thd_thd")
    if not isinstance(params.qkv_dtype, torch.dtype):
        raise TypeError(f"qkv_dtype is {params.qkv_dtype!r}; it takes a torch.dtype")
    for name, accepted in _CHOICES.items():
        if getattr(params, name) not in accepted:
            raise ValueError(f"{name} is {getattr(params, name)!r}; it takes {checks.one_of(accepted)}")
    for name in _SIZES:
        if not checks.is_int(size := getattr(params, name)) or size < 1:
            raise ValueError(f"{name} is {size!r}; it takes an int from 1")
    if not checks.is_real(params.attention_dropout) or not 0 <= params.attention_dropout <= 1:
        raise ValueError(f"attention_dropout is {params.attention_dropout!r}; it takes a probability")
    window = params.window_size
    if window is not None and not (
        isinstance(window, (tuple, list)) and len(window) == 2 and all(map(checks.is_int, window))
    ):
        raise ValueError(f"window_size is {window!r}; it takes (left, right), with -1 for an open side, or None")


def switch(name: str, default: int = 1) -> int:
    """As TransformerEngine reads it: any integer, of which 0 is off."""
    try:
        return int(os.environ.get(name, default))
    except ValueError:
        raise ValueError(
            f"{name} is {os.environ[name]!r}; it takes an integer, such as 0 for off or 1 for on"
        ) from None
