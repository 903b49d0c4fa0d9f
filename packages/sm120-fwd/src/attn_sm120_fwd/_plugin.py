"""What this package offers attn-core. The entry point `sm120-fwd` refers to PLUGIN."""

import torch

from attn_core.plugin import Command, Evidence, Implementation, Plugin, Support

_HALVES, _BAND = (torch.bfloat16, torch.float16), ("gqa", "lse", "causal", "window")
_EVIDENCE = {
    "sm90": Evidence.HARDWARE,
    **dict.fromkeys(("sm80", "sm86", "sm89", "sm120", "sm121"), Evidence.SAME_SOURCE),
}

MMA = Implementation(
    name="sm120.mma",
    op="attention",
    forward="attn_sm120_fwd._backends.mma.forward:forward",
    supports=Support(
        archs=tuple(_EVIDENCE),
        dtypes=_HALVES,
        dims={"head_dim": range(8, 257, 8)},
        features=(*_BAND, "dense_mask", "structured_mask", "sequences", "softcap", "sink", "alibi"),
    ),
    priority=50,
    images="attn_sm120_fwd",
    evidence=_EVIDENCE,
)

FLEX = Implementation(
    name="sm120.flex",
    op="attention",
    forward="attn_core.plugin.flex:forward",
    supports=Support(
        min_capability=(8, 0),
        dtypes=_HALVES,
        dims={"head_dim": (64, 128)},
        features=(*_BAND, "score_mod", "mask_mod"),
    ),
    priority=1,
    requires=("triton",),
    compiles=True,
    evidence=_EVIDENCE,
)

PLUGIN = Plugin(
    api_version=2,
    implementations=(MMA, FLEX),
    demos=(Command(name="masks", target="attn_sm120_fwd._demo:demo", help="A mask, and the tiles that it leaves"),),
    benchmarks=tuple(
        Command(name=f"fwd-{name}", target=f"attn_sm120_fwd._bench:{name}", help=description, needs_gpu=True)
        for name, description in (
            ("dense", "Dense and causal attention forward"),
            ("padded", "The same, with as few blocks on an SM as SM120 holds"),
            ("masked", "Documents and a window"),
            ("step", "A LocateAnything step"),
        )
    ),
)
