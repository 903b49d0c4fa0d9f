"""What this package offers attn-core. The entry point `sparse-mla-v4` refers to PLUGIN."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from attn_core.plugin import Call, Command, Evidence, Implementation, Op, Plugin, Support

_BLACKWELL = ("sm100", "sm103")
_WARP_MMA = ("sm80", "sm86", "sm89", "sm120", "sm121")
_OTHER_ARCHS = (*_WARP_MMA[:3], *_BLACKWELL, *_WARP_MMA[3:])
_SUPPORT = Support(
    min_capability=(8, 0),
    dtypes=(torch.bfloat16, torch.float16),
    dims={"d_qk": (512, 576), "rope_dim": (64,)},
    features=(
        "fp8_cache",
        "v41_cache",
        "no_rope_cache",
        "extra_pool",
        "q_rope",
        "q_rope_without_norm",
        "fp8_out",
        "fp8_out_block_32",
        "signals",
        "max_sms",
        "batch_invariant",
    ),
)

TRITON = Implementation(
    name="mla.triton",
    op="sparse_mla",
    forward="attn_sparse_mla_v4._backends.triton.sparse_mla:forward",
    supports=_SUPPORT,
    priority=10,
    requires=("triton",),
    compiles=True,
    evidence={"sm90": Evidence.HARDWARE, **dict.fromkeys(_OTHER_ARCHS, Evidence.SAME_SOURCE)},
)

SM90 = Implementation(
    name="mla.sm90",
    op="sparse_mla",
    forward="attn_sparse_mla_v4._backends.cuda.sparse_mla:sm90",
    supports=replace(_SUPPORT, archs=("sm90",), dtypes=(torch.bfloat16,)),
    priority=100,
    images="attn_sparse_mla_v4",
    evidence={"sm90": Evidence.HARDWARE},
)

SM90_BACKWARD = replace(
    SM90,
    op="sparse_mla_backward",
    forward="attn_sparse_mla_v4._backends.cuda.sparse_mla_backward:sm90",
    supports=replace(SM90.supports, dims={"d_qk": (512, 576)}, features=("deterministic",)),
)

SM80 = replace(
    SM90,
    name="mla.sm80",
    forward="attn_sparse_mla_v4._backends.cuda.sparse_mla:sm80",
    supports=replace(SM90.supports, archs=_WARP_MMA, features=tuple(x for x in _SUPPORT.features if x != "signals")),
    evidence=dict.fromkeys(_WARP_MMA, Evidence.SAME_SOURCE),
)


def _leaves_sms_to_the_producer(call: Call, _: object) -> Iterable[str]:
    bound, sms = dict(call.dims).get("waiting_sms"), call.device.multiprocessors
    if bound is not None and not 0 < bound < (sms or torch.inf):
        yield (
            f"max_sms is {bound or None}; with signals.q_ready it takes fewer than all SMs{f' ({sms})' * bool(sms)}, "
            "or the waiting call would starve its producer"
        )


SM100 = replace(
    SM90,
    name="mla.sm100",
    forward="attn_sparse_mla_v4._backends.cuda.sparse_mla:sm100",
    supports=replace(SM90.supports, archs=_BLACKWELL),
    evidence=dict.fromkeys(_BLACKWELL, Evidence.EMULATED),
    rules=_leaves_sms_to_the_producer,
)

_BF16, _FP32 = (torch.bfloat16,), (torch.float32,)
_ROPE, _ROWS = {"rope_dim": (64,)}, {"channels": (128, 512), "rope_dim": (64,)}
_STEM = {"key_dim": (512,), "rope_dim": (64,)}
_LOGITS = Support(dtypes=_FP32, dims={"index_heads": (32, 64), "index_dim": (128,)}, features=("mxfp4", "paged"))


def _stage(name: str, folder: str, dims: dict[str, int] | None = None, *features: str) -> Op:
    """A folder with one op names its reference `forward`, and its cases `SCENARIOS`."""
    module, is_alone = f"attn_sparse_mla_v4._ops.{folder}", folder in ("index_logits", "topk")
    reference, cases = ("forward", "SCENARIOS") if is_alone else (name, name.upper())
    return Op(
        name=name,
        dims=dims or {},
        features=features,
        reference=f"{module}.reference:{reference}",
        cases=f"{module}.cases:{cases}",
        differentiable=False,
        auxiliary=True,
    )


_WIDE_NORM, _PLAIN_CACHE = "norm_above_2048", "plain_cache_not_bf16"
LOGITS_OP = _stage(
    "index_logits", "index_logits", {"index_heads": 64, "index_dim": 128}, "mxfp4", "paged", "page_not_multiple_of_64"
)
OPS = (
    LOGITS_OP,
    _stage("fp8_linear", "gemm"),
    _stage("frontend", "gemm", {"key_dim": 512, "rope_dim": 64}, _WIDE_NORM),
    _stage("root_fusion", "gemm", {"key_dim": 512, "rope_dim": 64, "index_dim": 128}, _WIDE_NORM, _PLAIN_CACHE),
    _stage("learned_topk", "topk", {}, "k_above_2048"),
    _stage("quantize", "quantize", {"rope_dim": 64}, _WIDE_NORM),
    _stage("index_queries", "quantize", {"rope_dim": 64}),
    _stage("insert_rows", "cache", {"channels": 512, "rope_dim": 64}, _PLAIN_CACHE),
    _stage("compress", "compress", {"channels": 512, "rope_dim": 64}, _PLAIN_CACHE),
    _stage("save_state", "compress", {"channels": 512}),
    _stage("gather_rows", "cache"),
    _stage("gather_index_keys", "cache"),
    _stage("entry_slots", "indices"),
    _stage("combine_indices", "indices"),
    replace(_stage("selected_logits", "indexer_loss", {"index_dim": 128}, "deterministic"), differentiable=True),
    _stage("summed_weights", "indexer_loss", {"d_qk": 512}),
)

# What each module of _backends/cuda takes, by op.
_KERNELS = {
    "index_logits": {"index_logits": _LOGITS},
    "gemm": {
        "fp8_linear": Support(dtypes=_BF16),
        "frontend": Support(dtypes=_BF16, dims=_STEM),
        "root_fusion": Support(dtypes=_BF16, dims={**_STEM, "index_dim": (128,)}),
    },
    "topk": {"learned_topk": Support(dtypes=_BF16 + _FP32)},
    "rows": {
        **dict.fromkeys(("quantize", "index_queries"), Support(dtypes=_BF16, dims=_ROPE)),
        **dict.fromkeys(("insert_rows", "compress"), Support(dtypes=_BF16 + _FP32, dims=_ROWS)),
        "save_state": Support(dtypes=_BF16 + _FP32, dims={"channels": _ROWS["channels"]}),
        **dict.fromkeys(("gather_rows", "gather_index_keys", "entry_slots", "combine_indices"), Support()),
    },
}


def _from_images(name: str, modules: Iterable[str], archs: tuple[str, ...], evidence: Evidence) -> list[Implementation]:
    return [
        Implementation(
            name=name,
            op=op,
            forward=f"attn_sparse_mla_v4._backends.cuda.{module}:{archs[0] if module == op else op}",
            supports=replace(support, archs=archs),
            priority=100,
            images="attn_sparse_mla_v4",
            build_switch="ATTN_BUILD_PIPELINE",
            evidence=dict.fromkeys(archs, evidence),
        )
        for module in modules
        for op, support in _KERNELS[module].items()
    ]


TRITON_LOGITS = replace(
    TRITON,
    name="v4.triton",
    op=LOGITS_OP.name,
    forward="attn_sparse_mla_v4._backends.triton.index_logits:forward",
    supports=replace(_LOGITS, min_capability=(8, 0), features=LOGITS_OP.features),
)
TRITON_TRAINING = [
    replace(
        TRITON,
        name=name,
        op=op,
        forward=f"attn_sparse_mla_v4._backends.triton.{module}:{op}",
        supports=replace(_SUPPORT, dims=dims, features=features, backward=op == "selected_logits"),
    )
    for name, module, op, dims, features in (
        ("mla.triton", "backward", "sparse_mla_backward", {"d_qk": (512, 576)}, ("deterministic",)),
        ("v4.triton", "loss", "selected_logits", {"index_dim": (128,)}, ("deterministic",)),
        ("v4.triton", "loss", "summed_weights", {"d_qk": (512, 576)}, ()),
    )
]

PLUGIN = Plugin(
    api_version=2,
    ops=OPS,
    implementations=(
        SM90,
        SM90_BACKWARD,
        SM100,
        SM80,
        TRITON,
        TRITON_LOGITS,
        *TRITON_TRAINING,
        *_from_images("v4.sm90", _KERNELS, ("sm90",), Evidence.HARDWARE),
        *_from_images("v4.sm100", ("index_logits", "gemm"), _BLACKWELL, Evidence.EMULATED),
        *_from_images("v4.sm80", ("index_logits",), _WARP_MMA, Evidence.SAME_SOURCE),
        *_from_images("v4.cuda", ("topk", "rows"), _OTHER_ARCHS, Evidence.SAME_SOURCE),
    ),
    demos=(
        Command(name="mla", target="attn_sparse_mla_v4._demo:demo", help="A V4 decode step over FP8 caches"),
        Command(name="v4", target="attn_sparse_mla_v4._demo:layer_demo", help="A whole V4 attention layer"),
    ),
    benchmarks=tuple(
        Command(name=f"mla-{name}", target=f"attn_sparse_mla_v4._bench.{target}", help=description, needs_gpu=True)
        for name, target, description in (
            ("prefill", "suites:prefill", "Sparse MLA prefill"),
            ("decode", "suites:decode", "Sparse MLA decode over FP8 caches"),
            ("layouts", "suites:layouts", "Decode over the 528- and 288-byte caches, against V4's"),
            ("16-heads", "suites:few_heads", "Sparse MLA with 16 heads; FlashMLA is padded to 64"),
            ("fused", "suites:fused", "Sparse MLA with the norm, both rotations and FP8 output"),
            ("triton", "suites:portable", "Sparse MLA, the best backend against Triton"),
            ("logits", "selection:logits", "The indexer's FP8 logits"),
            ("paged-logits", "selection:paged_logits", "The indexer's FP8 logits over a paged cache"),
            ("topk", "selection:topk", "Exact top-k of the indexer's logits"),
            ("mxfp4-logits", "selection:mxfp4_logits", "The indexer's MXFP4 logits against its FP8 ones"),
            ("selection", "selection:selection", "From index queries and keys to the selection"),
            ("linear", "gemms:linear", "V4-Pro's FP8 projections"),
            ("fusions", "gemms:fusions", "Each fusion against its unfused stages"),
            ("layer", "layer:layer", "A whole V4-Pro CSA layer"),
            ("eager", "layer:eager", "That layer's decode step when it is called, against a CUDA graph"),
            ("stages", "layer:stages", "Each stage of that layer"),
            ("backward", "training:backward", "Sparse MLA's backward, also deterministic, against cuDNN's"),
            ("indexer-loss", "training:loss", "The indexer's loss with its gradients"),
            ("training", "training:layer", "One V4-Flash CSA layer in transformers, with and without enable_v4"),
            ("dsa", "dsa:prefill", "One layer of V3.2 and GLM-5 in transformers, with and without enable_dsa"),
        )
    ),
)
