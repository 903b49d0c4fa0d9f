"""What this package offers attn-core. The entry point `sparse-mla-v4` refers to PLUGIN."""

from dataclasses import replace

import torch

from attn_core.plugin import Command, Evidence, Implementation, Plugin, Support
from attn_sparse_mla_v4.stages.logits.call import OP as LOGITS_OP
from attn_sparse_mla_v4.stages.topk.op import OP as TOPK_OP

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
    evidence={
        "sm90": Evidence.HARDWARE,
        **dict.fromkeys(("sm80", "sm86", "sm89", "sm100", "sm103", "sm120", "sm121"), Evidence.SAME_SOURCE),
    },
)

SM90 = Implementation(
    name="mla.sm90",
    op="sparse_mla",
    forward="attn_sparse_mla_v4.backends.sm90:forward",
    supports=replace(_SUPPORT, archs=("sm90",), dtypes=(torch.bfloat16,)),
    priority=100,
    images="attn_sparse_mla_v4",
    evidence={"sm90": Evidence.HARDWARE},
)

TOPK = Implementation(
    name="v4.sm90",
    op=TOPK_OP.name,
    forward="attn_sparse_mla_v4.stages.topk.cuda:forward",
    supports=Support(archs=("sm90",), dtypes=(torch.float32,)),
    priority=100,
    images="attn_sparse_mla_v4",
    evidence={"sm90": Evidence.HARDWARE},
)

LOGITS = replace(
    TOPK,
    op=LOGITS_OP.name,
    forward="attn_sparse_mla_v4.stages.logits.sm90:forward",
    supports=replace(TOPK.supports, dims={"index_heads": (64,), "index_dim": (128,)}, features=("paged",)),
)

PLUGIN = Plugin(
    api_version=1,
    ops=(LOGITS_OP, TOPK_OP),
    implementations=(SM90, TRITON, LOGITS, TOPK),
    demos=(Command(name="mla", target="attn_sparse_mla_v4.demo:demo", help="A V4 decode step over FP8 caches"),),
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
        )
    ),
)
