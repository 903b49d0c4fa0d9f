"""What this package offers attn-core. The entry point `sparse-mla-v4` refers to PLUGIN."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from attn_core._declarations import Call
from attn_core.plugin import Command, Evidence, Implementation, Op, Plugin, Support
from attn_sparse_mla_v4.stages.compressor.ops import COMPRESS, SAVE_STATE
from attn_sparse_mla_v4.stages.indices.combine import COMBINE_INDICES
from attn_sparse_mla_v4.stages.indices.slots import ENTRY_SLOTS
from attn_sparse_mla_v4.stages.logits.call import OP as LOGITS_OP
from attn_sparse_mla_v4.stages.products.frontend import FRONTEND
from attn_sparse_mla_v4.stages.products.linear import FP8_LINEAR
from attn_sparse_mla_v4.stages.products.root import ROOT_FUSION
from attn_sparse_mla_v4.stages.registration import Stage
from attn_sparse_mla_v4.stages.rows.gather import GATHER_INDEX_KEYS, GATHER_ROWS
from attn_sparse_mla_v4.stages.rows.insert import INSERT_ROWS
from attn_sparse_mla_v4.stages.rows.quantize import QUANTIZE
from attn_sparse_mla_v4.stages.rows.queries import INDEX_QUERIES
from attn_sparse_mla_v4.stages.topk.op import OP as TOPK_OP

_BLACKWELL = ("sm100", "sm103")
_OTHER_ARCHS = ("sm80", "sm86", "sm89", *_BLACKWELL, "sm120", "sm121")
_SUPPORT = Support(
    min_capability=(8, 0),
    dtypes=(torch.bfloat16, torch.float16),
    dims={"d_qk": (512, 576), "rope_dim": (64,)},
    features=("fp8_cache", "extra_pool", "q_rope", "fp8_out", "signals", "max_sms", "batch_invariant"),
)

TRITON = Implementation(
    name="mla.triton",
    op="sparse_mla",
    forward="attn_sparse_mla_v4.backends.triton:forward",
    supports=_SUPPORT,
    priority=10,
    requires=("triton",),
    compiles=True,
    evidence={"sm90": Evidence.HARDWARE, **dict.fromkeys(_OTHER_ARCHS, Evidence.SAME_SOURCE)},
)

SM90 = Implementation(
    name="mla.sm90",
    op="sparse_mla",
    forward="attn_sparse_mla_v4.backends.native:sm90",
    supports=replace(_SUPPORT, archs=("sm90",), dtypes=(torch.bfloat16,)),
    priority=100,
    images="attn_sparse_mla_v4",
    evidence={"sm90": Evidence.HARDWARE},
)


def _leaves_sms_to_the_producer(call: Call, _: object) -> Iterable[str]:
    bound, sms = dict(call.dims).get("waiting_sms"), call.device.multiprocessors
    if bound is not None and not 0 < bound < (sms or math.inf):
        yield (
            f"max_sms is {bound or None}; with signals.q_ready it takes fewer than all SMs{f' ({sms})' * bool(sms)}, "
            "or the waiting call would starve its producer"
        )


SM100 = replace(
    SM90,
    name="mla.sm100",
    forward="attn_sparse_mla_v4.backends.native:sm100",
    supports=replace(SM90.supports, archs=_BLACKWELL),
    evidence=dict.fromkeys(_BLACKWELL, Evidence.EMULATED),
    rules=_leaves_sms_to_the_producer,
)

_BF16, _FP32 = (torch.bfloat16,), (torch.float32,)
_ROPE, _ROWS = {"rope_dim": (64,)}, {"channels": (128, 512), "rope_dim": (64,)}
_STEM = {"key_dim": (512,), "rope_dim": (64,)}
_INDEX = {"index_heads": (64,), "index_dim": (128,)}


def _kernel(stage: Stage, **support: Any) -> tuple[Op, str, Support]:
    return stage.op, f"{stage.target}.kernel", Support(**support)


# Those of csrc/stages, and of csrc/products.
_PORTABLE = (
    (TOPK_OP, "attn_sparse_mla_v4.stages.topk.cuda:forward", Support(dtypes=_FP32)),
    _kernel(QUANTIZE, dtypes=_BF16, dims=_ROPE),
    _kernel(INDEX_QUERIES, dtypes=_BF16, dims=_ROPE),
    _kernel(INSERT_ROWS, dtypes=_BF16 + _FP32, dims=_ROWS),
    _kernel(COMPRESS, dtypes=_BF16 + _FP32, dims=_ROWS),
    _kernel(SAVE_STATE, dtypes=_BF16 + _FP32, dims={"channels": _ROWS["channels"]}),
    *(_kernel(stage) for stage in (GATHER_ROWS, GATHER_INDEX_KEYS, ENTRY_SLOTS, COMBINE_INDICES)),
)
_PRODUCTS = (
    _kernel(FP8_LINEAR, dtypes=_BF16),
    _kernel(FRONTEND, dtypes=_BF16, dims=_STEM),
    _kernel(ROOT_FUSION, dtypes=_BF16, dims={**_STEM, "index_dim": (128,)}),
)


def _logits(arch: str) -> tuple[Op, str, Support]:
    support = Support(dtypes=_FP32, dims=_INDEX, features=("mxfp4", "paged"))
    return LOGITS_OP, f"attn_sparse_mla_v4.stages.logits.native:{arch}", support


def _from_images(
    name: str, kernels: Iterable[tuple[Op, str, Support]], archs: tuple[str, ...], evidence: Evidence
) -> list[Implementation]:
    return [
        Implementation(
            name=name, op=op.name, forward=forward, supports=replace(support, archs=archs), priority=100,
            images="attn_sparse_mla_v4", build_switch="ATTN_BUILD_PIPELINE", evidence=dict.fromkeys(archs, evidence),
        )
        for op, forward, support in kernels
    ]  # fmt: skip


TRITON_LOGITS = replace(
    TRITON,
    name="v4.triton",
    op=LOGITS_OP.name,
    forward="attn_sparse_mla_v4.stages.logits.triton:forward",
    supports=Support(
        min_capability=(8, 0), dtypes=_FP32, dims={**_INDEX, "index_heads": (32, 64)}, features=LOGITS_OP.features
    ),
)

PLUGIN = Plugin(
    api_version=1,
    ops=(LOGITS_OP, *(op for op, _, _ in (*_PRODUCTS, *_PORTABLE))),
    implementations=(
        SM90,
        SM100,
        TRITON,
        TRITON_LOGITS,
        *_from_images("v4.sm90", (_logits("sm90"), *_PRODUCTS, *_PORTABLE), ("sm90",), Evidence.HARDWARE),
        *_from_images("v4.sm100", (_logits("sm100"), *_PRODUCTS), _BLACKWELL, Evidence.EMULATED),
        *_from_images("v4.cuda", _PORTABLE, _OTHER_ARCHS, Evidence.SAME_SOURCE),
    ),
    demos=(
        Command(name="mla", target="attn_sparse_mla_v4.demo:demo", help="A V4 decode step over FP8 caches"),
        Command(name="v4", target="attn_sparse_mla_v4.demo:layer_demo", help="A whole V4 attention layer"),
    ),
    benchmarks=tuple(
        Command(name=f"mla-{name}", target=f"attn_sparse_mla_v4.bench.{target}", help=description)
        for name, target, description in (
            ("prefill", "suites:prefill", "Sparse MLA prefill"),
            ("decode", "suites:decode", "Sparse MLA decode over FP8 caches"),
            ("16-heads", "suites:few_heads", "Sparse MLA with 16 heads; FlashMLA is padded to 64"),
            ("fused", "suites:fused", "Sparse MLA with the norm, both rotations and FP8 output"),
            ("triton", "suites:portable", "Sparse MLA, the best backend against Triton"),
            ("logits", "selection:logits", "The indexer's FP8 logits"),
            ("paged-logits", "selection:paged_logits", "The indexer's FP8 logits over a paged cache"),
            ("topk", "selection:topk", "Exact top-k of the indexer's logits"),
            ("mxfp4-logits", "selection:mxfp4_logits", "The indexer's MXFP4 logits against its FP8 ones"),
            ("selection", "selection:selection", "From index queries and keys to the selection"),
            ("linear", "products:linear", "V4-Pro's FP8 projections"),
            ("fusions", "products:fusions", "Each fusion against its unfused stages"),
            ("layer", "layer:layer", "A whole V4-Pro CSA layer"),
            ("stages", "layer:stages", "Each stage of that layer"),
        )
    ),
)
