"""What this package offers attn-core. The entry point `vsa` refers to PLUGIN."""

from dataclasses import replace

import torch

from attn_core.plugin import Command, Evidence, Implementation, Op, Plugin, Support

_SUPPORT = Support(
    min_capability=(8, 0),
    dtypes=(torch.bfloat16, torch.float16),
    dims={"head_dim": (64, 128), "block_size": (64, 128, 256)},
    features=("gqa", "lse", "deterministic"),
    backward=True,
)
_WITH_INT8 = replace(_SUPPORT, features=(*_SUPPORT.features, "int8"))
_FOR_APPROXIMATION = replace(_SUPPORT, dims={"head_dim": (64, 128)}, features=(), backward=False)

TRITON = Implementation(
    name="vsa.triton",
    op="block_sparse_attention",
    forward="attn_vsa._backends.triton.block_sparse:forward",
    supports=_WITH_INT8,
    priority=10,
    requires=("triton",),
    compiles=True,
    evidence={
        "sm90": Evidence.HARDWARE,
        **dict.fromkeys(("sm80", "sm86", "sm89", "sm100", "sm103", "sm120", "sm121"), Evidence.SAME_SOURCE),
    },
)

CPU = Implementation(
    name="vsa.cpu",
    op="block_sparse_attention",
    forward="attn_vsa._backends.cpu:forward",
    supports=Support(
        devices=("cpu",),
        dtypes=(torch.bfloat16, torch.float16, torch.float32),
        features=("gqa", "lse", "deterministic"),
    ),
    priority=10,
)

APPROXIMATE = Op(
    name="approximate_attention",
    dims={"head_dim": 128},
    reference="attn_vsa._ops.approximate.reference:forward",
    cases="attn_vsa._ops.approximate.cases:SCENARIOS",
    differentiable=False,
)
TRITON_APPROXIMATE = replace(
    TRITON, op=APPROXIMATE.name, forward="attn_vsa._backends.triton.approximate:forward", supports=_FOR_APPROXIMATION
)

_SIZES = {"head_dim": 128, "block_size": 64}
STEPS = tuple(
    Op(
        name=f"vsa_{name}",
        dims={} if name == "select" else _SIZES,
        reference=f"attn_vsa._ops.{name}.reference:forward",
        cases=f"attn_vsa._ops.cases:{name.upper()}",
        differentiable=name == "attend",
        auxiliary=True,
    )
    for name in ("pool", "select", "attend")
)


def _from_image(name: str, archs: tuple[str, ...], evidence: Evidence) -> list[Implementation]:
    support = replace(_WITH_INT8 if "sm90" in archs else _SUPPORT, archs=archs)
    kernels = {
        "block_sparse_attention": ("block_sparse:forward", support),
        APPROXIMATE.name: ("approximate:forward", replace(_FOR_APPROXIMATION, archs=archs)),
        "vsa_pool": ("steps:pool", replace(support, features=(), backward=False)),
        "vsa_select": ("steps:select", Support(archs=archs, dtypes=(torch.float32,))),
        "vsa_attend": ("steps:attend", replace(support, features=())),
    }
    return [
        Implementation(
            name=name,
            op=op,
            forward=f"attn_vsa._backends.cuda.{target}",
            supports=supports,
            priority=100,
            requires=("triton",) if op == APPROXIMATE.name else (),
            compiles=op == APPROXIMATE.name,
            compiled_features={"int8"} & set(supports.features),
            images="attn_vsa",
            evidence=dict.fromkeys(archs, evidence),
        )
        for op, (target, supports) in kernels.items()
    ]


SM90, *_SM90_STEPS = _from_image("vsa.sm90", ("sm90",), Evidence.HARDWARE)
SM100, *_SM100_STEPS = _from_image("vsa.sm100", ("sm100", "sm103"), Evidence.EMULATED)

PLUGIN = Plugin(
    api_version=2,
    ops=(APPROXIMATE, *STEPS),
    implementations=(SM90, SM100, TRITON, CPU, TRITON_APPROXIMATE, *_SM90_STEPS, *_SM100_STEPS),
    demos=(
        Command(name="vsa", target="attn_vsa._demo.command:demo", help="VSA on a moving clip", priority=100),
        Command(name="wan", target="attn_vsa._demo.wan:demo", help="Denoising steps through diffusers"),
    ),
    benchmarks=tuple(
        Command(name=name, target=f"attn_vsa._bench.{target}", help=description, needs_gpu=name != "vsa-forward")
        for name, target, description in (
            ("vsa-forward", "block_sparse:full_blocks", "Forward on full blocks"),
            ("vsa-ragged", "block_sparse:ragged", "Forward on Wan's ragged grids"),
            ("vsa-backward", "block_sparse:backward", "Backward on full blocks"),
            ("vsa-uneven", "block_sparse:uneven_backward", "Backward on local and hot-column lists"),
            ("vsa-whole", "whole_op:wan", "The whole op at Wan's sizes; memory in multiples of q"),
            ("vsa-long", "whole_op:long_video", "The whole op at ten times 480p; memory in multiples of q"),
            ("vsa-dense", "whole_op:dense", "The whole op at sparsity 0; memory in multiples of q"),
            ("vsa-approximate", "approximate:whole_call", "approximate_attention at Wan's sizes, beside Sol-Attn"),
            ("vsa-models", "models:steps", "A step of two blocks of Wan and HunyuanVideo, eager and compiled"),
            ("vsa-triton", "block_sparse:portable", "Triton forward on full blocks"),
            ("vsa-shapes", "block_sparse:other_shapes", "Forward at other block sizes and head dims"),
            ("vsa-blackwell", "block_sparse:blackwell", "Both directions on 10.0 and 10.3, beside the Triton tier"),
            ("vsa-host", "block_sparse:host_time", "Host time of a call on tiny tensors"),
        )
    ),
)
