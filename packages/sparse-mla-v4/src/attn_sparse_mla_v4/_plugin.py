"""What this package offers attn-core. The entry point `sparse-mla-v4` refers to PLUGIN."""

from dataclasses import replace

import torch

from attn_core.plugin import Command, Evidence, Implementation, Plugin, Support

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

PLUGIN = Plugin(
    api_version=1,
    implementations=(SM90, TRITON),
    demos=(Command(name="mla", target="attn_sparse_mla_v4.demo:demo", help="A V4 decode step over FP8 caches"),),
    benchmarks=tuple(
        Command(name=f"mla-{name}", target=f"attn_sparse_mla_v4.bench.suites:{target}", help=description)
        for name, target, description in (
            ("prefill", "prefill", "Sparse MLA prefill"),
            ("decode", "decode", "Sparse MLA decode over FP8 caches"),
            ("16-heads", "few_heads", "Sparse MLA with 16 heads; FlashMLA is padded to 64"),
            ("fused", "fused", "Sparse MLA with the norm, both rotations and FP8 output"),
            ("triton", "portable", "Sparse MLA, the best backend against Triton"),
        )
    ),
)
