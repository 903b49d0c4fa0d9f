"""The distribution flash-attn-3."""

import importlib
import importlib.util
import inspect
from collections.abc import Iterator

import torch

from attn_backend_select._backends import _flash_family, _layout
from attn_backend_select._rules import details_of, widths_of
from attn_core import AttentionArgs
from attn_core.plugin import Call, stand_ins


def _module(name: str) -> str | None:
    """Newer builds keep their modules in the package flash_attn_3."""
    places = [f"flash_attn_3.{name}", name] if importlib.util.find_spec("flash_attn_3") else [name]
    return next((place for place in places if importlib.util.find_spec(place)), None)


_INTERFACE, _CONFIG = _module("flash_attn_interface") or "flash_attn_interface", _module("flash_attn_config")
_dense, _packed = (
    stand_ins.original(_INTERFACE, "flash_attn_func"),
    stand_ins.original(_INTERFACE, "flash_attn_varlen_func"),
)
_FLAGS = importlib.import_module(_CONFIG).CONFIG["build_flags"] if _CONFIG else {}
_LEFT_OUT = {name.partition("DISABLE_")[2].upper() for name, is_set in _FLAGS.items() if is_set}


def left_out(call: Call) -> Iterator[str]:
    """What the call needs and this build lacks."""
    details, width = details_of(call), max(widths_of(call))
    is_repacked = "window" in call.features and "causal" not in call.features and not details.is_square
    needs = {
        "BACKWARD": call.needs_grad,
        "LOCAL": "window" in call.features,
        "SOFTCAP": "softcap" in call.features,
        "FP16": call.dtype == torch.float16,
        "VARLEN": details.layout == "packed" or is_repacked,
        "SM8X": call.device.tensor_cores != "wgmma",
        "HDIM256": all(size < width or f"HDIM{size}" in _LEFT_OUT for size in (64, 96, 128, 192)),
    }
    for name, is_needed in needs.items():
        if is_needed and name in _LEFT_OUT:
            yield f"was built with FLASH_ATTENTION_DISABLE_{name}"
    if {"lse", "sink"} & set(call.features) and "return_attn_probs" not in inspect.signature(_dense).parameters:
        yield "was built from a commit that returns no lse"


def forward(args: AttentionArgs) -> _layout.Results:
    def kernel(piece: _flash_family.Piece) -> _layout.Results:
        q, k, v, _, packing, window, causal, with_lse = piece
        is_training = q.requires_grad or k.requires_grad or v.requires_grad
        # With 0 splits it cuts the keys of a few queries among the SMs, but cannot be traced.
        splits = 1 if is_training or torch.compiler.is_compiling() or "SPLIT" in _LEFT_OUT else 0
        result = (_dense if packing is None else _packed)(
            q,
            k,
            v,
            *(packing or ()),
            softmax_scale=args.scale,
            causal=causal,
            window_size=window,
            softcap=args.softcap or 0.0,
            num_splits=splits,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **({"return_attn_probs": True} if with_lse else {}),
        )
        return (result, None) if isinstance(result, torch.Tensor) else (result[0], result[1] if with_lse else None)

    has_pair = "HDIMDIFF192" not in _LEFT_OUT and (args.q.shape[3], args.v.shape[3]) == (192, 128)
    takes_pair = has_pair and args.q.is_cuda and torch.cuda.get_device_capability(args.q.device) == (9, 0)
    return _flash_family.attend(kernel, args, takes_pair=takes_pair)
