"""What this package offers attn-core. The entry point `backend-select` refers to PLUGIN."""

import torch

from attn_backend_select import _rules
from attn_backend_select._ranking import rank
from attn_core.plugin import Command, Evidence, Implementation, Library, Plugin, Support

_CUDNN_OF_TORCH_2_11 = 91900


def _cudnn_version() -> str:
    """A CPU build of PyTorch has none, and describes GPUs with that of the oldest PyTorch that we take."""
    try:
        number = torch.backends.cudnn.version() or _CUDNN_OF_TORCH_2_11
    except RuntimeError:  # the one that loads does not suit PyTorch
        return "0"
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


CUDNN = Library(name="cudnn", versions=">=9", bundled=_cudnn_version)
_TORCH = Library(name="torch", versions=">=2.11.0a0", bundled=lambda: str(torch.__version__))
_FRONTEND = Library(name="nvidia-cudnn-frontend", versions=">=1.35.1,<2")
_ADAPTERS = "attn_backend_select._backends"
_HALVES, _FLOATS = (torch.bfloat16, torch.float16), (torch.bfloat16, torch.float16, torch.float32)
_BAND = ("gqa", "lse", "causal", "window")
_MASKS = ("dense_mask", "structured_mask", "sequences")
_RUN_ON_HOPPER = {"sm90": Evidence.HARDWARE, "others": Evidence.NOT_RUN}
_OF_FRONTEND = {"sm90": Evidence.HARDWARE, "sm100": Evidence.NOT_RUN, "sm103": Evidence.NOT_RUN}


def _flash(*features: str) -> Support:
    return Support(
        min_capability=(8, 0),
        dtypes=_HALVES,
        features=(*_BAND, "structured_mask", "sequences", "sink", *features),
        backward=True,
    )


IMPLEMENTATIONS = (
    Implementation(
        name="flash-attn-2",
        op="attention",
        forward=f"{_ADAPTERS}.flash_attn_2:forward",
        library=Library(name="flash-attn", versions=">=2.1.1,<3"),
        supports=_flash("value_dim", "softcap", "alibi", "dropout"),
        rules=_rules.flash_attn_2,
        evidence={"any": Evidence.NOT_RUN},
    ),
    Implementation(
        name="flash-attn-3",
        op="attention",
        forward=f"{_ADAPTERS}.flash_attn_3:forward",
        library=Library(name="flash-attn-3", versions=">=3.0.0b1,<4", also=("tokenspeed-fa3",)),
        supports=_flash("value_dim", "softcap"),
        rules=_rules.flash_attn_3,
        confirm=f"{_ADAPTERS}.flash_attn_3:left_out",
        evidence=_RUN_ON_HOPPER,
    ),
    Implementation(
        name="flash-attn-4",
        op="attention",
        forward=f"{_ADAPTERS}.flash_attn_4:forward",
        library=Library(name="flash-attn-4", versions=">=4.0.0b5,<5"),
        supports=_flash("value_dim", "softcap"),
        rules=_rules.flash_attn_4,
        compiles=True,
        evidence=_RUN_ON_HOPPER,
    ),
    Implementation(
        name="sdpa-flash",
        op="attention",
        forward=f"{_ADAPTERS}.sdpa:flash",
        library=_TORCH,
        supports=_flash("dropout"),
        rules=_rules.sdpa_flash,
        confirm=f"{_ADAPTERS}.sdpa:flash_refusals",
        evidence=_RUN_ON_HOPPER,
    ),
    Implementation(
        name="sdpa-cudnn",
        op="attention",
        forward=f"{_ADAPTERS}.sdpa:cudnn",
        library=CUDNN,
        supports=Support(
            min_capability=(8, 0), dtypes=_HALVES, features=(*_BAND, *_MASKS, "value_dim", "dropout"), backward=True
        ),
        rules=_rules.sdpa_cudnn,
        confirm=f"{_ADAPTERS}.sdpa:cudnn_refusals",
        compiles=True,
        evidence=_RUN_ON_HOPPER,
    ),
    Implementation(
        name="sdpa-efficient",
        op="attention",
        forward=f"{_ADAPTERS}.sdpa:efficient",
        library=_TORCH,
        supports=Support(
            min_capability=(5, 0), dtypes=_FLOATS, features=(*_BAND, *_MASKS, "value_dim", "dropout"), backward=True
        ),
        rules=_rules.sdpa_efficient,
        confirm=f"{_ADAPTERS}.sdpa:efficient_refusals",
        evidence=_RUN_ON_HOPPER,
    ),
    Implementation(
        name="sdpa-math",
        op="attention",
        forward=f"{_ADAPTERS}.sdpa:math",
        library=_TORCH,
        supports=Support(features=("gqa", "causal", "window", *_MASKS, "value_dim", "dropout"), backward=True),
        evidence={"cpu": Evidence.HARDWARE, **_RUN_ON_HOPPER},
    ),
    Implementation(
        name="flex",
        op="attention",
        forward="attn_core.plugin.flex:forward",
        library=_TORCH,
        supports=Support(
            min_capability=(8, 0),
            dtypes=_HALVES,
            features=(*_BAND, *_MASKS, "softcap", "sink", "alibi", "score_mod", "mask_mod"),
            backward=True,
        ),
        rules=_rules.flex,
        requires=("triton",),
        compiles=True,
        evidence=_RUN_ON_HOPPER,
    ),
    Implementation(
        name="cudnn-flex",
        op="attention",
        forward=f"{_ADAPTERS}.cudnn_flex:forward",
        library=_FRONTEND,
        supports=Support(
            archs=tuple(_OF_FRONTEND),
            dtypes=_HALVES,
            dims={"head_dim": (64, 128)},  # at 112 its gradients are wrong
            features=(*_BAND, "structured_mask"),
            backward=True,
        ),
        rules=_rules.cudnn_flex,
        compiles=True,
        evidence=_OF_FRONTEND,
    ),
    Implementation(
        name="flashinfer",
        op="attention",
        forward=f"{_ADAPTERS}.flashinfer:forward",
        library=Library(name="flashinfer-python", versions=">=0.3,<1"),
        supports=Support(
            min_capability=(8, 0), dtypes=_HALVES, dims={"head_dim": (64, 128, 256)}, features=(*_BAND, "softcap")
        ),
        rules=_rules.flashinfer,
        confirm=f"{_ADAPTERS}.flashinfer:cannot_build",
        compiles=True,
        evidence=_RUN_ON_HOPPER,
    ),
    Implementation(
        name="flashmla",
        op="sparse_mla",
        forward=f"{_ADAPTERS}.flashmla:forward",
        library=Library(name="flash-mla", versions=">=1.0.0,<2", also=("tokenspeed-flashmla",)),
        supports=Support(
            devices=("cuda",), dtypes=(torch.bfloat16,), dims={"d_qk": (512, 576)}, features=("fp8_cache", "extra_pool")
        ),
        rules=_rules.flashmla,
        confirm=f"{_ADAPTERS}.flashmla:lacks_kernels",
        priority=20,
        evidence=_RUN_ON_HOPPER,
    ),
    Implementation(
        name="cudnn-block-sparse",
        op="block_sparse_attention",
        forward=f"{_ADAPTERS}.cudnn_block_sparse:forward",
        library=_FRONTEND,
        supports=Support(
            archs=tuple(_OF_FRONTEND),
            dtypes=(torch.bfloat16,),
            dims={"head_dim": (128,), "block_size": (64, 128)},
            features=("gqa", "lse"),
            backward=True,
        ),
        priority=15,
        compiles=True,
        evidence=_OF_FRONTEND,
    ),
    Implementation(
        name="cudnn-sparse-mla",
        op="sparse_mla_backward",
        forward=f"{_ADAPTERS}.cudnn_sparse_mla:backward",
        library=_FRONTEND,
        supports=Support(archs=tuple(_OF_FRONTEND), dtypes=_HALVES, dims={"d_qk": (512, 576)}),
        priority=15,
        compiles=True,
        evidence=_OF_FRONTEND,
    ),
    Implementation(
        name="fastvideo",
        op="block_sparse_attention",
        forward=f"{_ADAPTERS}.fastvideo:forward",
        library=Library(name="fastvideo-kernel", versions=">=0.3.2,<1"),
        supports=Support(
            min_capability=(8, 0),
            dtypes=(torch.bfloat16,),
            dims={"head_dim": (64, 128), "block_size": (64,)},
            features=("gqa", "lse"),
            backward=True,
        ),
        rules=_rules.fastvideo,
        confirm=f"{_ADAPTERS}.fastvideo:lacks_backward",
        priority=5,
        requires=("triton",),
        compiles=True,
        evidence=_RUN_ON_HOPPER,
    ),
)

PLUGIN = Plugin(
    api_version=2,
    implementations=IMPLEMENTATIONS,
    ranking=rank,
    commands=(
        Command(
            name="tune",
            target="attn_backend_select._tuning.command:tune",
            help="Time the backends, and store the winners.",
        ),
    ),
    benchmarks=(
        Command(
            name="select",
            target="attn_backend_select._bench:select",
            help="The choice against each valid backend",
            needs_gpu=True,
        ),
    ),
)
