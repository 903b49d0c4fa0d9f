"""What this package offers attn-core. The entry point `vsa` refers to PLUGIN."""

from dataclasses import replace

import torch

from attn_core.plugin import Command, Evidence, Implementation, Plugin, Support

_SUPPORT = Support(
    min_capability=(8, 0),
    dtypes=(torch.bfloat16, torch.float16),
    dims={"head_dim": (64, 128), "block_size": (64, 128, 256)},
    features=("gqa", "lse"),
    backward=True,
)

TRITON = Implementation(
    name="vsa.triton",
    op="block_sparse_attention",
    forward="attn_vsa.backends.triton:forward",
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
    name="vsa.sm90",
    op="block_sparse_attention",
    forward="attn_vsa.backends.sm90:forward",
    supports=replace(_SUPPORT, archs=("sm90",)),
    priority=100,
    images="attn_vsa",
    backward_from=TRITON.name,
    evidence={"sm90": Evidence.HARDWARE},
)

PLUGIN = Plugin(
    api_version=1,
    implementations=(SM90, TRITON),
    demos=(
        Command(name="vsa", target="attn_vsa.demo.command:demo", help="VSA on a moving clip", priority=100),
        Command(name="wan", target="attn_vsa.demo.wan:demo", help="Denoising steps through diffusers"),
    ),
    benchmarks=(
        Command(name="vsa-forward", target="attn_vsa.bench.forward:full_blocks", help="Forward on full blocks"),
        Command(name="vsa-ragged", target="attn_vsa.bench.forward:ragged", help="Forward on Wan's ragged grids"),
        Command(name="vsa-triton", target="attn_vsa.bench.forward:portable", help="Triton forward on full blocks"),
        Command(
            name="vsa-shapes",
            target="attn_vsa.bench.forward:other_shapes",
            help="Forward at other block sizes and head dims",
        ),
        Command(name="vsa-host", target="attn_vsa.bench.forward:host_time", help="Host time of a call on tiny tensors"),
    ),
)
