"""What makes an outside backend invalid for a call, beyond its `Support`. Each function is pure and yields reasons.

A rule rests on a fact about the device or on the library's version. What is merely slow belongs in ranking.py.
"""

from collections.abc import Iterator

import torch
from packaging.version import Version

from attn_core.plugin import Call, Device
from attn_core.plugin.ranking import Details, Versions

Reasons = Iterator[str]

# FlashAttention-2's backward for head dims above 192 has a smaller kernel for GPUs with less, and it lacks dropout.
_ROOMY_BYTES = 144 * 1024
_GRID_LIMIT = 65535
_NEWEST_OF_SDPA = (12, 1)


def details_of(call: Call) -> Details:
    """Without any, those of a dense call whose sizes are open."""
    dropout, layout = 0.1 * ("dropout" in call.features), "packed" if "sequences" in call.features else "dense"
    return call.details or Details(0, 0, 0, 0, 0, True, dict(call.dims)["head_dim"], dropout, layout)


def widths_of(call: Call) -> tuple[int, int]:
    return dict(call.dims)["head_dim"], details_of(call).value_dim


def is_before(version: Version, release: str) -> bool:
    return Version(version.base_version) < Version(release)


def wide_backward(device: Device, width: int, dropout: float) -> Reasons:
    """Of FlashAttention-2, and of PyTorch's copy of it."""
    if width > 192 and dropout and device.shared_memory < _ROOMY_BYTES:
        yield (
            f"the backward with dropout at head_dim {width} needs {_ROOMY_BYTES // 1024} KiB of shared memory "
            f"and {device.arch} has {device.shared_memory // 1024}; no kernel runs, and the gradients are wrong"
        )


def _flash_family(call: Call, widest: int) -> Reasons:
    details = details_of(call)
    if widest > 256:
        yield f"head_dim is {widest}; takes at most 256"
    if "sink" in call.features and call.needs_grad:
        yield "gradients are needed; has no backward with a sink"
    yield from _dense_or_packed(details)


def _dense_or_packed(details: Details) -> Reasons:
    if details.layout not in ("dense", "packed"):
        yield f"sequences are {details.layout}; takes only packed ones"
    yield from _grid(details)


def _grid(details: Details) -> Reasons:
    if max(details.batch, details.heads) > _GRID_LIMIT:
        yield f"the batch or the heads number over {_GRID_LIMIT}"


def flash_attn_2_widths(device: Device, version: Version, width: int, dropout: float, needs_grad: bool) -> Reasons:
    if needs_grad:
        yield from wide_backward(device, width, dropout)
        if width > 192 and device.shared_memory < _ROOMY_BYTES and is_before(version, "2.5.5"):
            yield f"flash-attn version {version} is out of range for this backward at head_dim {width}; takes >=2.5.5"


def flash_attn_2(call: Call, versions: Versions) -> Reasons:
    details, version, used, width = details_of(call), versions["flash-attn"], set(call.features), max(widths_of(call))
    yield from _flash_family(call, width)
    used |= {"lse"} if "sink" in used else set()  # a sink is applied afterwards, through the lse
    yield from flash_attn_2_widths(call.device, version, width, details.dropout, call.needs_grad)
    needs = [
        ("2.3", "a window", "window" in used),
        ("2.4", "ALiBi", "alibi" in used),
        ("2.4.1", "a deterministic backward", details.deterministic and call.needs_grad),
        ("2.6", "softcap", "softcap" in used),
        ("2.6", "the lse of packed sequences", {"lse", "sequences"} <= used),
        ("2.7", "torch.compile", details.traced),
        ("2.7.3", call.device.arch, (call.device.capability or (0, 0)) >= (10, 0)),
    ]
    for release, what, applies in needs:
        if applies and is_before(version, release):
            yield f"flash-attn version {version} is out of range for {what}; takes >={release}"
    if {"softcap", "dropout"} <= used:
        yield "does not take softcap together with dropout"
    if {"lse", "dropout"} <= used:
        yield "gives the lse of a call with dropout only by storing every weight"
    if {"lse", "alibi"} <= used:
        yield "gives a shifted lse under ALiBi"
    if details.learns_bias:
        yield "has no gradient for alibi_slopes"


def flash_attn_3(call: Call, versions: Versions) -> Reasons:
    details, version, (width, value_width) = details_of(call), versions["flash-attn-3"], widths_of(call)
    if call.device.tensor_cores != "wgmma" and (call.device.capability or (0, 0))[0] != 8:
        yield f"has no kernels for {call.device.arch}, which lacks wgmma"
    yield from _flash_family(call, max(width, value_width))
    if details.deterministic and call.needs_grad and max(width, value_width) > 192:
        yield "has no deterministic backward above head_dim 192"
    if version.is_prerelease and ({"lse", "sink"} & set(call.features) or details.traced):
        yield f"flash-attn-3 version {version} is out of range for the lse and for torch.compile; takes >=3.0.0"


def flash_attn_4_widths(device: Device, version: Version, width: int, value_width: int) -> Reasons:
    widest = max(width, value_width)
    if device.tensor_cores == "tcgen05":
        if widest > 128 and (width, value_width) not in ((192, 128), (256, 256)):
            yield f"head dims are {width} and {value_width}; above 128 it takes 192 with 128, or 256 with 256"
        if (width, value_width) == (256, 256) and version <= Version("4.0.0b10"):
            yield f"flash-attn-4 version {version} is out of range for head_dim 256 on {device.arch}; takes >4.0.0b10"
        if min(width, value_width) < 32 and version <= Version("4.0.0b14"):
            yield f"flash-attn-4 version {version} is out of range for a head_dim below 32; takes >4.0.0b14"
    elif device.tensor_cores == "mma.sync":
        if widest > 128:
            yield f"head_dim is {widest}; on {device.arch} it takes at most 128, for want of shared memory"
        if (device.capability or (0, 0))[0] not in (8, 12):
            yield f"has no kernels for {device.arch}"
        elif (device.capability or (0, 0))[0] == 12 and version <= Version("4.0.0b12"):
            yield f"flash-attn-4 version {version} is out of range for {device.arch}; takes >4.0.0b12"


def flash_attn_4(call: Call, versions: Versions) -> Reasons:
    details, device, used, widths = details_of(call), call.device, set(call.features), widths_of(call)
    yield from _flash_family(call, max(widths))
    version = versions["flash-attn-4"]
    yield from flash_attn_4_widths(device, version, *(size + -size % 8 for size in widths))
    is_wide = device.tensor_cores == "tcgen05" and min(widths) > 192
    if is_wide and (lacking := sorted(used & {"softcap", "window"})):
        yield f"does not implement {lacking[0]} at head_dim 256 on {device.arch}"
    if call.needs_grad and (device.capability or (0, 0)) < (9, 0):
        yield f"gradients are needed; has no backward on {device.arch}"
    elif call.needs_grad and device.tensor_cores == "mma.sync" and "softcap" in used:
        yield f"has no backward with softcap on {device.arch}"
    if call.needs_grad and device.tensor_cores == "mma.sync" and "window" in used and version <= Version("4.0.0b20"):
        yield f"flash-attn-4 version {version} is out of range for training a window on {device.arch}; takes >4.0.0b20"
    if call.needs_grad and details.deterministic and (device.tensor_cores == "mma.sync" or is_wide):
        yield f"has no deterministic backward for this on {device.arch}"
    if details.traced:
        yield "torch.compile cannot trace it"


def _sdpa_range(device: Device) -> Reasons:
    """A real device is put to PyTorch itself, whose range grows."""
    if device.described and (device.capability or (0, 0)) > _NEWEST_OF_SDPA:
        yield f"device is {device.arch}; PyTorch is known to take it only up to sm121"


def sdpa_flash(call: Call, _versions: Versions) -> Reasons:
    width, device = widths_of(call)[0], call.device
    yield from _sdpa_range(device)
    yield from _flash_family(call, width)
    if call.needs_grad:
        yield from wide_backward(device, width, details_of(call).dropout)
        if 192 < width <= 224 and device.shared_memory < _ROOMY_BYTES:
            yield f"has no backward at head_dim {width} with {device.shared_memory // 1024} KiB of shared memory"
        elif width > 192 and device.capability == (8, 7) and (width <= 224 or "dropout" in call.features):
            yield f"PyTorch counts sm87 among the GPUs with too little shared memory for head_dim {width}"


def sdpa_efficient(call: Call, _versions: Versions) -> Reasons:
    step, capability = 4 if call.dtype == torch.float32 else 8, call.device.capability or (0, 0)
    yield from _sdpa_range(call.device)
    yield from _grid(details_of(call))
    if call.dtype == torch.bfloat16 and capability < (8, 0):
        yield f"dtype is bfloat16, which {call.device.arch} lacks"
    if any(size % step for size in widths_of(call)):
        yield "head dims are {} and {}; takes multiples of {}".format(*widths_of(call), step)


def _cudnn_widths(call: Call, version: Version, is_lenient: bool) -> Reasons:
    widths, is_roomy = widths_of(call), (call.device.capability or (0, 0))[0] in (9, 10)
    is_wide_pair = is_roomy and widths == (192, 128) and not is_before(version, "9.11")
    is_wide = is_roomy and not is_before(version, "9.23") and (not call.needs_grad or widths == (256, 256))
    is_wide = is_wide or (is_lenient and not is_before(version, "9.10"))
    if any(size % 8 for size in widths):
        yield "head dims are {} and {}; takes multiples of 8".format(*widths)
    elif max(widths) > (256 if is_wide else 128) and not is_wide_pair:
        yield "head dims are {} and {}; ".format(*widths) + f"cuDNN {version} has no kernel that wide for this call"


def sdpa_cudnn(call: Call, versions: Versions) -> Reasons:
    details, version = details_of(call), versions["cudnn"]
    yield from _sdpa_range(call.device)
    yield from _grid(details)
    # Later releases of PyTorch refuse more. What this one also takes on Hopper has been checked there.
    is_lenient = is_before(versions["torch"], "2.12") and call.device.tensor_cores == "wgmma"
    yield from _cudnn_widths(call, version, is_lenient)
    if details.keys == 1:
        yield "takes more than one key"
    if details.deterministic:
        yield "is not deterministic, as PyTorch's deterministic mode asks"
    if details.dropout * 16 % 1 and not is_lenient:
        yield f"dropout is {details.dropout}; takes multiples of 1/16"
    if details.dropout and details.queries == 1:
        yield "does not take dropout with one query"
    if details.dropout and Version("9.11.0") < version < Version("9.14"):
        yield f"cudnn version {version} is out of range for dropout; takes <=9.11.0 or >=9.14"


def flex(call: Call, _versions: Versions) -> Reasons:
    """It is held to what compiled and was right in torch 2.11."""
    width, details, used = widths_of(call)[0], details_of(call), set(call.features)
    if not 16 <= width <= 128:  # a wider kernel may ask for more shared memory than even an H100 has
        yield f"head_dim is {width}; takes 16 to 128"
    yield from _dense_or_packed(details)
    is_stored = bool({"dense_mask", "structured_mask", "sequences"} & used)
    if is_stored and 1 in (details.queries, details.keys):
        yield "takes a mask or sequences only with more than one query and key"
    if details.traced and (is_stored or "alibi" in used or 0 in (details.queries, details.keys)):
        yield "under torch.compile it takes no mask, sequences, ALiBi or open lengths"


def flashinfer(call: Call, _versions: Versions) -> Reasons:
    if "window" in call.features and "causal" not in call.features:
        yield "takes a window only together with causal"
    if details_of(call).traced:
        yield "torch.compile cannot trace it"


def flashmla(call: Call, _versions: Versions) -> Reasons:
    if (call.device.capability or (0, 0))[0] not in (9, 10):
        yield f"has no kernels for {call.device.arch}"


def fastvideo(call: Call, _versions: Versions) -> Reasons:
    if call.needs_grad and call.device.tensor_cores != "wgmma":
        yield "gradients are needed; without wgmma its backward rounds the scaled keys, and is far off for large scores"
