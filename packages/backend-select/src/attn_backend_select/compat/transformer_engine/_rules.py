"""Why each of TransformerEngine's backends cannot serve a call. Each function is pure and yields reasons."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from packaging.version import Version

from attn_backend_select import _rules
from attn_backend_select._rules import Reasons, is_before
from attn_backend_select.compat.transformer_engine._params import AttentionParams, formats_of
from attn_core.plugin import Device, Library

Answer = tuple[bool, Version | None, bool, Any, bool, list[bool]]

FLASH_2 = Library(name="flash-attn", versions=">=2.1.1,<2.8.5")
FLASH_3 = Library(name="flash-attn-3")
FLASH_4 = Library(name="flash-attn-4")


@dataclass(frozen=True)
class Problem:
    params: AttentionParams
    device: Device
    deterministic: bool

    @property
    def capability(self) -> tuple[int, int]:
        return self.device.capability or (0, 0)

    @property
    def width(self) -> int:
        return max(self.params.head_dim_qk, self.params.head_dim_v)

    @property
    def has_window(self) -> bool:
        left, right = self.params.window_size or (-1, -1)
        return left != -1 or right not in (-1, 0)

    @property
    def needs_backward(self) -> bool:
        return getattr(self.params, "requires_backward", True)

    @property
    def is_fp8(self) -> bool:
        recipe = (self.params.fp8_meta or {}).get("recipe")
        return self.params.qkv_dtype == torch.float8_e4m3fn or bool(
            self.params.fp8 and getattr(recipe, "fp8_dpa", True)
        )


def is_packed(params: AttentionParams) -> bool:
    return "thd" in formats_of(params.qkv_layout)


def _is_cross(params: AttentionParams) -> bool:
    return params.max_seqlen_q != params.max_seqlen_kv


def flash_2_head_dims(params: AttentionParams, device: Device, version: Version) -> Reasons:
    """TransformerEngine pads q, k and v to the wider of the two, but not to a multiple of 8."""
    width = max(params.head_dim_qk, params.head_dim_v)
    if width > 256 or width % 8:
        yield f"the head dim is {width}; takes multiples of 8 up to 256"
    needs_grad = params.is_training and getattr(params, "requires_backward", True)
    yield from _rules.flash_attn_2_widths(device, version, width, params.attention_dropout, needs_grad)


def fused_dropout_is_slow(params: AttentionParams, device: Device) -> bool:
    """A preference for FlashAttention-2, which never removes cuDNN."""
    return (
        params.is_training and is_packed(params) and params.attention_dropout > 0 and device.tensor_cores == "tcgen05"
    )


def _refuse(**reasons: object) -> Reasons:
    return (f"does not take {name.replace('_', ' ')}" for name, applies in reasons.items() if applies)


def _accelerated(problem: Problem, oldest: tuple[int, int], takes_fp8: bool = False) -> Reasons:
    if problem.capability < oldest:
        yield "device is {}; needs sm{}{} or later".format(problem.device.arch, *oldest)
    params = problem.params
    yield from _refuse(
        this_dtype=params.qkv_dtype not in (torch.bfloat16, torch.float16, torch.float8_e4m3fn),
        FP8_here=problem.is_fp8 and not takes_fp8,
        an_arbitrary_mask=params.attn_mask_type == "arbitrary",
    )
    if params.context_parallel:
        mask, bias = params.attn_mask_type, params.core_attention_bias_type
        yield from _refuse(
            context_parallelism_with_a_KV_cache=params.inference_params is not None,
            context_parallelism_with_a_bottom_right_mask="bottom_right" in mask,
            context_parallelism_with_causal_cross_attention="causal" in mask and _is_cross(params),
            context_parallelism_with_this_bias=bias != "no_bias" and (bias != "post_scale_bias" or is_packed(params)),
        )


def _any_flash(problem: Problem) -> Reasons:
    params, bias = problem.params, problem.params.core_attention_bias_type
    is_top_left = params.attn_mask_type in ("causal", "padding_causal") or (
        not params.bottom_right_diagonal and (problem.has_window or bias == "alibi")
    )
    return _refuse(
        a_bias=bias not in ("no_bias", "alibi") or params.core_attention_bias_shape is not None,
        a_sink=params.softmax_type != "vanilla",
        a_top_left_diagonal_with_unlike_lengths=is_top_left and _is_cross(params),
        a_KV_cache_on_this_GPU=params.inference_params is not None and problem.capability[0] == 12,
        context_parallelism_with_FP8=params.context_parallel and problem.is_fp8,
        return_max_logit=params.return_max_logit,
        a_score_mod=params.has_score_mod or params.has_score_mod_bprop,
    )


def flash_2(problem: Problem, version: Version) -> Reasons:
    params, cache, softcap = problem.params, problem.params.inference_params, getattr(problem.params, "softcap", 0)
    is_paged = getattr(cache, "is_paged", False)
    page = cache.page_size if is_paged else params.max_seqlen_kv
    yield from _accelerated(problem, (8, 0))
    yield from _any_flash(problem)
    yield from flash_2_head_dims(params, problem.device, version)
    yield from _refuse(
        gaps_between_sequences=is_packed(params) and params.pad_between_seqs,
        pages_that_are_no_multiple_of_256=cache is not None and page % 256,
        softcap_with_dropout_in_training=softcap and params.attention_dropout and params.is_training,
        split_keys=params.num_splits != 1,
    )
    needs = {
        "2.3": problem.has_window,
        "2.4": params.core_attention_bias_type == "alibi",
        "2.4.1": problem.deterministic,
        "2.5": is_paged,
        "2.6": softcap,
        "2.7.3": problem.capability >= (10, 0),
    }
    for release, applies in needs.items():
        if applies and is_before(version, release):
            yield f"flash-attn version {version} is out of range for this call; takes >={release}"


def _later_flash(problem: Problem) -> Reasons:
    yield from _any_flash(problem)
    yield from _refuse(
        dropout=problem.params.attention_dropout,
        ALiBi=problem.params.core_attention_bias_type == "alibi",
        head_dims_that_are_no_multiple_of_8=problem.params.head_dim_qk % 8 or problem.params.head_dim_v % 8,
    )


def flash_3(problem: Problem, _version: Version) -> Reasons:
    params, width, value_width = problem.params, problem.params.head_dim_qk, problem.params.head_dim_v
    if problem.device.tensor_cores != "wgmma":
        yield f"device is {problem.device.arch}, which lacks wgmma"
    is_pair = (128 < width <= 192 and 96 < value_width <= 128) or (width <= 64 and value_width <= 512)
    yield from _accelerated(problem, (9, 0), takes_fp8=not params.is_training and value_width <= 256)
    yield from _later_flash(problem)
    yield from _refuse(
        these_head_dims=width > 256 or (width != value_width and not is_pair),
        a_deterministic_backward_this_wide=problem.deterministic and params.is_training and problem.width > 192,
        softcap_here=getattr(params, "softcap", 0) and (params.context_parallel or problem.width > 256),
    )


def _misaligns_dv(params: AttentionParams) -> bool:
    """FlashAttention-4's backward on tcgen05 stores dv in pieces that it has sized for dk."""
    of_k, of_v = (math.ceil(width / 16) * 8 for width in (params.head_dim_qk, params.head_dim_v))
    return params.head_dim_qk >= 128 and bool(of_v % math.gcd(32, of_k))


def flash_4(problem: Problem, version: Version) -> Reasons:
    params, kind = problem.params, problem.device.tensor_cores
    is_wide = kind == "tcgen05" and problem.width == 256
    yield from _accelerated(problem, (9, 0))
    yield from _later_flash(problem)
    yield from _rules.flash_attn_4_widths(problem.device, version, params.head_dim_qk, params.head_dim_v)
    yield from _refuse(
        these_head_dims=problem.width > 256,
        these_head_dims_in_training=kind == "tcgen05" and params.is_training and _misaligns_dv(params),
        cross_attention_this_wide=is_wide and _is_cross(params),
        a_KV_cache=params.inference_params is not None,
        this_context_parallelism=params.context_parallel and params.cp_comm_type not in ("p2p", "all_gather", "a2a"),
        softcap=getattr(params, "softcap", 0),
        a_window_this_wide=is_wide and problem.has_window,
        split_keys_on_this_GPU=params.num_splits != 1 and kind != "tcgen05",
        a_deterministic_backward=problem.deterministic and problem.needs_backward and (is_wide or kind == "mma.sync"),
    )
    gathers = params.context_parallel and params.cp_comm_type == "all_gather"
    oldest = Version("4.0.0b33" if problem.needs_backward else "4.0.0b31")
    if is_wide and is_packed(params) and (params.pad_between_seqs or gathers) and version < oldest:
        yield f"flash-attn-4 version {version} is out of range for gaps between sequences this wide; takes >={oldest}"


def _fused_takes_widths(problem: Problem, cudnn: Version) -> bool:
    params, major = problem.params, problem.capability[0]
    pair = params.head_dim_qk, params.head_dim_v
    if pair[0] % 8 or pair[1] % 8:
        return False
    if problem.width <= (256 if major == 9 else 128):
        return True
    if not params.is_training:
        return not is_before(cudnn, "9.10.2")
    if pair == (192, 128):
        return major >= 10 and major != 12 and not is_before(cudnn, "9.11")
    is_plain = not params.attention_dropout and params.core_attention_bias_type == "no_bias"
    return (
        pair == (256, 256)
        and major == 10
        and is_plain
        and not is_before(cudnn, "9.25" if is_packed(params) else "9.23")
    )


def fused(problem: Problem, cudnn: Version) -> Reasons:
    """An estimate of cuDNN's verdict, which only cuDNN can give."""
    params, major = problem.params, problem.capability[0]
    yield from _accelerated(problem, (9, 0) if is_packed(params) else (8, 0), takes_fp8=major in (9, 10, 11))
    if major == 12 and is_before(cudnn, "9.18.1"):
        yield f"cudnn version {cudnn} is out of range for {problem.device.arch}; takes >=9.18.1"
    yield from _refuse(
        these_head_dims=not _fused_takes_widths(problem, cudnn),
        a_window_with_dropout=problem.has_window and params.attention_dropout,
        a_window_with_more_queries_than_keys=problem.has_window and params.max_seqlen_q > params.max_seqlen_kv,
        a_KV_cache_on_this_GPU=params.inference_params is not None and (problem.capability == (8, 9) or major == 12),
        a_deterministic_backward=problem.deterministic and params.is_training and major in (8, 12),
        softcap=getattr(params, "softcap", 0),
        split_keys=params.num_splits != 1,
    )
    if params.context_parallel:
        exchange = params.cp_comm_type
        yield from _refuse(
            this_context_parallelism_with_a_sink=params.softmax_type != "vanilla" and exchange != "a2a",
            this_context_parallelism_with_a_bias=params.core_attention_bias_type != "no_bias" and exchange != "p2p",
            this_context_parallelism_with_a_window=problem.has_window and "p2p" in exchange,
            an_exchange_of_an_odd_number_of_heads="a2a" in exchange and (params.num_heads | params.num_gqa_groups) % 2,
        )


def unfused(problem: Problem) -> Reasons:
    params = problem.params
    return _refuse(
        FP8=problem.is_fp8,
        gaps_between_sequences=is_packed(params) and params.pad_between_seqs,
        context_parallelism=params.context_parallel,
        split_keys=params.num_splits != 1,
        a_score_mod=params.has_score_mod or params.has_score_mod_bprop,
    )


def preferred(params: AttentionParams, device: Device, flash: Version | None, fused: Any, has_unfused: bool) -> Answer:
    """Among the valid ones: a release of FlashAttention, a sub-backend of cuDNN, and plain PyTorch."""
    has_flash, has_fused = flash is not None, fused is not None
    flash_first = (device.capability or (0, 0)) < (9, 0) or fused_dropout_is_slow(params, device)
    use_flash = has_flash and (flash_first or not has_fused)
    use_fused = has_fused and not use_flash
    use_unfused = has_unfused and not use_flash and not use_fused
    return use_flash, flash, use_fused, fused, use_unfused, [has_flash, has_fused, has_unfused]
