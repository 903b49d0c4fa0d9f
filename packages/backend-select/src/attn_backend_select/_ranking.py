"""Which of the backends of `attention` is preferred. Nothing here can make one invalid."""

from collections.abc import Sequence

from attn_backend_select._rules import details_of, widths_of
from attn_backend_select._tuning import tuning_file
from attn_core.plugin import Call, Implementation, ranking

_FEW_QUERIES, _FEW_KEYS = 64, 16
_MOST_SCORES_OF_MATH, _FEW_SCORES = 2**24, 2**26
_MOST_WORK_OF_SHORT_PACKING = 2**35  # scores times the head dim
_BELOW_REFERENCE = -2000
_OF_REFERENCE = -1000
_OF_UNTIMED = 12  # above our Triton kernels, and below FlashMLA and cuDNN


def _needs_stored_mask(call: Call) -> bool:
    """Whether a kernel that knows only top-left causal must be given a mask, and then skips no tile."""
    details = details_of(call)
    is_skewed = "causal" in call.features and not details.is_square and details.queries != 1
    return is_skewed or bool({"window", "dense_mask", "structured_mask", "sequences"} & set(call.features))


def priorities(call: Call) -> dict[str, int]:
    """On the scale of the declared priorities, where this project's warp-level forward has 50."""
    details, device = details_of(call), call.device
    is_native = device.tensor_cores in ("wgmma", "tcgen05")  # only then can anything beat FlashAttention-2 by much
    scores = details.batch * details.heads * details.queries * details.keys
    is_small = 0 < scores <= _MOST_SCORES_OF_MATH or details.dropout > 0
    found = {
        "flash-attn-3": 90 if is_native else 43,
        "flash-attn-4": (95 if device.tensor_cores == "tcgen05" or "value_dim" in call.features else 87)
        if is_native
        else 30,
        "sdpa-cudnn": 85 if is_native else 35,
        "cudnn-flex": 97 if scores >= _FEW_SCORES else 19,  # it spends more time on the host than small calls take
        "flash-attn-2": 45,
        "sdpa-flash": 44,
        "flex": 20,
        "flashinfer": 19,  # its first call needs a whole toolkit, and compiles for minutes
        "sdpa-efficient": 15,
        # It stores every score. So does the reference, but only for a backward with the later options.
        "sdpa-math": 0 if is_small and device.type not in ("cpu", "meta") else _BELOW_REFERENCE,
        "reference": _OF_REFERENCE,
    }
    if 0 < details.keys < _FEW_KEYS and device.type == "cuda":
        # Its gradients are then up to three times as far off as plain PyTorch's, and the scores take little room.
        found |= {"sdpa-efficient": -1, "sdpa-math": 0}
    if details.mask:  # without the longest document's length they launch blocks for the whole sequence in each
        found |= {"flash-attn-2": 19, "sdpa-flash": 19}
    is_short = 0 < scores * max(widths_of(call)) <= _MOST_WORK_OF_SHORT_PACKING
    if details.layout == "packed" and is_short and device.tensor_cores == "wgmma":
        found["sm120.mma"] = 91  # FlashAttention's kernels need their offsets guarded, which takes over 100 us
    if 0 < details.queries < _FEW_QUERIES:
        # Memory bounds decoding, so what counts is splitting the keys. cuDNN would build a plan at each step.
        found |= {"flash-attn-3": min(found["flash-attn-3"], 48), "flash-attn-4": 30, "sdpa-cudnn": 12}
        found["cudnn-flex"] = 19
    elif _needs_stored_mask(call):
        found["sdpa-cudnn"] = 18
    elif details.dropout and device.tensor_cores == "tcgen05":  # reported to be 5 to 7 times slower with dropout
        found["sdpa-cudnn"] = 35
    elif device.tensor_cores == "wgmma" and max(widths_of(call)) <= 64 and not call.needs_grad:
        found["sdpa-cudnn"] = 96
    if not details.lengths_recur:
        found["sdpa-cudnn"] = 12
    return found


def _declared(implementation: Implementation) -> int:
    """A kernel that has run on no real GPU has never been timed either."""
    return min(implementation.priority, _OF_UNTIMED) if implementation.needs_verification else implementation.priority


def by_rules(call: Call, implementations: Sequence[Implementation]) -> list[str]:
    found = priorities(call) if call.op == "attention" else {"reference": _OF_REFERENCE}
    ranked = sorted(implementations, key=lambda each: (-found.get(each.name, _declared(each)), each.name))
    return [each.name for each in ranked]


def rank(call: Call, implementations: Sequence[Implementation], versions: ranking.Versions) -> list[str]:
    """What `attn tune` timed comes first, and what it found wrong comes last."""
    names = by_rules(call, implementations)
    seconds, wrong = tuning_file.measured(call, versions)
    if call.details and not call.details.lengths_recur:  # its time was taken with a plan
        seconds = {name: time for name, time in seconds.items() if name != "sdpa-cudnn"}
    return sorted(names, key=lambda name: (name in wrong, name not in seconds, seconds.get(name, 0.0)))
