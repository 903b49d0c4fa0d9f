"""What makes an outside backend invalid for a call, beyond its `Support`. Each function is pure and yields reasons.

A rule rests on a fact about the device or on the library's version. What is merely slow belongs in _ranking.py.
"""

from collections.abc import Iterator

import torch
from packaging.version import Version

from attn_core.plugin import Call, Device
from attn_core.plugin.ranking import Details, Versions

Reasons = Iterator[str]

# FlashAttention-2's backward for head dims above 192 has a smaller kernel for GPUs with less, and it lacks dropout.
_ROOMY_BYTES = 144 * 1024
_GRID_LIMIT, _DENSE_OR_PACKED = 65535, ("dense", "packed")
_NEWEST_OF_SDPA = (12, 1)


def details_of(call: Call) -> Details:
    """Without any, those of a dense call whose sizes are open."""
    dropout, layout = 0.1 * ("dropout" in call.features), "packed" if "sequences" in call.features else "dense"
    return call.details or Details(0, 0, 0, 0, 0, True, dict(call.dims)["head_dim"], dropout, layout)


def widths_of(call: Call) -> tuple[int, int]:
    return dict(call.dims)["head_dim"], details_of(call).value_dim


def is_before(version: Version, release: str) -> bool:
    return Version(version.base_version) < Version(release)


def failed(*rules: tuple[object, str]) -> Reasons:
    """Each rule is a condition, and the reason that it gives if it holds."""
    return (reason for applies, reason in rules if applies)


def _major(device: Device) -> int:
    return (device.capability or (0, 0))[0]


def _too_old(library: str, version: Version, what: str, accepted: str) -> str:
    return f"{library} version {version} is out of range for {what}; takes {accepted}"


def wide_backward(device: Device, width: int, dropout: float) -> Reasons:
    """Of FlashAttention-2, and of PyTorch's copy of it."""
    if width > 192 and dropout and device.shared_memory < _ROOMY_BYTES:
        yield (
            f"the backward with dropout at head_dim {width} needs {_ROOMY_BYTES // 1024} KiB of shared memory "
            f"and {device.arch} has {device.shared_memory // 1024}; no kernel runs, and the gradients are wrong"
        )


def _grid(details: Details, layouts: tuple[str, ...] = ("dense", "packed", "padded", "paged")) -> Reasons:
    return failed(
        (details.layout not in layouts, f"sequences are {details.layout}; takes only packed ones"),
        (max(details.batch, details.heads) > _GRID_LIMIT, f"the batch or the heads number over {_GRID_LIMIT}"),
    )


def _flash_family(call: Call, widest: int) -> Reasons:
    details, is_masked = details_of(call), "structured_mask" in call.features
    yield from failed(
        (
            is_masked and (details.mask != "documents" or not details.is_square),
            "of masks it takes only masks.documents",
        ),
        (is_masked and "alibi" in call.features, "does not take ALiBi together with a mask"),
        (widest > 256, f"head_dim is {widest}; takes at most 256"),
        ("sink" in call.features and call.needs_grad, "gradients are needed; has no backward with a sink"),
    )
    yield from _grid(details, _DENSE_OR_PACKED)


def flash_attn_2_widths(device: Device, version: Version, width: int, dropout: float, needs_grad: bool) -> Reasons:
    yield from wide_backward(device, width, dropout * needs_grad)
    if needs_grad and width > 192 and device.shared_memory < _ROOMY_BYTES and is_before(version, "2.5.5"):
        yield _too_old("flash-attn", version, f"this backward at head_dim {width}", ">=2.5.5")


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
        ("2.6", "the lse of packed sequences", "lse" in used and bool({"sequences", "structured_mask"} & used)),
        ("2.7", "torch.compile", details.traced),
        ("2.7.3", call.device.arch, _major(call.device) >= 10),
    ]
    yield from failed(
        *(
            (applies and is_before(version, release), _too_old("flash-attn", version, what, f">={release}"))
            for release, what, applies in needs
        ),
        ({"softcap", "dropout"} <= used, "does not take softcap together with dropout"),
        ({"lse", "dropout"} <= used, "gives the lse of a call with dropout only by storing every weight"),
        ({"lse", "alibi"} <= used, "gives a shifted lse under ALiBi"),
        (details.learns_bias, "has no gradient for alibi_slopes"),
    )


def flash_attn_3(call: Call, versions: Versions) -> Reasons:
    details, device, version, widest = details_of(call), call.device, versions["flash-attn-3"], max(widths_of(call))
    yield from _flash_family(call, widest)
    yield from failed(
        (
            device.tensor_cores != "wgmma" and _major(device) != 8,
            f"has no kernels for {device.arch}, which lacks wgmma",
        ),
        (
            details.deterministic and call.needs_grad and widest > 192,
            "has no deterministic backward above head_dim 192",
        ),
        (
            version.is_prerelease and ({"lse", "sink"} & set(call.features) or details.traced),
            _too_old("flash-attn-3", version, "the lse and for torch.compile", ">=3.0.0"),
        ),
    )


def _needs_after(version: Version, beta: int, what: str, applies: bool) -> tuple[bool, str]:
    last = f"4.0.0b{beta}"
    return applies and version <= Version(last), _too_old("flash-attn-4", version, what, f">{last}")


def flash_attn_4_widths(device: Device, version: Version, width: int, value_width: int) -> Reasons:
    pair, on_tcgen05, on_mma = (width, value_width), device.tensor_cores == "tcgen05", device.tensor_cores == "mma.sync"
    return failed(
        (
            on_tcgen05 and max(pair) > 128 and pair not in ((192, 128), (256, 256)),
            f"head dims are {width} and {value_width}; above 128 it takes 192 with 128, or 256 with 256",
        ),
        _needs_after(version, 10, f"head_dim 256 on {device.arch}", on_tcgen05 and pair == (256, 256)),
        _needs_after(version, 14, "a head_dim below 32", on_tcgen05 and min(pair) < 32),
        (
            on_mma and max(pair) > 128,
            f"head_dim is {max(pair)}; on {device.arch} it takes at most 128, for want of shared memory",
        ),
        (on_mma and _major(device) not in (8, 12), f"has no kernels for {device.arch}"),
        _needs_after(version, 12, device.arch, _major(device) == 12),
    )


def flash_attn_4(call: Call, versions: Versions) -> Reasons:
    details, device, used, widths = details_of(call), call.device, set(call.features), widths_of(call)
    version, trains_on_mma = versions["flash-attn-4"], call.needs_grad and device.tensor_cores == "mma.sync"
    is_wide = device.tensor_cores == "tcgen05" and min(widths) > 192
    yield from _flash_family(call, max(widths))
    yield from flash_attn_4_widths(device, version, *(size + -size % 8 for size in widths))
    yield from failed(
        *(
            (is_wide and name in used, f"does not implement {name} at head_dim 256 on {device.arch}")
            for name in ("softcap", "window")
        ),
        (call.needs_grad and _major(device) < 9, f"gradients are needed; has no backward on {device.arch}"),
        (trains_on_mma and _major(device) >= 9 and "softcap" in used, f"has no backward with softcap on {device.arch}"),
        _needs_after(version, 20, f"training a window on {device.arch}", trains_on_mma and "window" in used),
        (
            details.deterministic and (trains_on_mma or (call.needs_grad and is_wide)),
            f"has no deterministic backward for this on {device.arch}",
        ),
        (details.traced, "torch.compile cannot trace it"),
    )


def _sdpa_range(device: Device) -> tuple[bool, str]:
    """A real device is put to PyTorch itself, whose range grows."""
    is_newer = device.described and (device.capability or (0, 0)) > _NEWEST_OF_SDPA
    return is_newer, f"device is {device.arch}; PyTorch is known to take it only up to sm121"


def sdpa_flash(call: Call, _versions: Versions) -> Reasons:
    width, device = widths_of(call)[0], call.device
    is_wide = call.needs_grad and width > 192
    yield from _flash_family(call, width)
    yield from wide_backward(device, width, details_of(call).dropout * call.needs_grad)
    yield from failed(
        _sdpa_range(device),
        (
            is_wide and width <= 224 and device.shared_memory < _ROOMY_BYTES,
            f"has no backward at head_dim {width} with {device.shared_memory // 1024} KiB of shared memory",
        ),
        (
            is_wide and device.capability == (8, 7) and (width <= 224 or "dropout" in call.features),
            f"PyTorch counts sm87 among the GPUs with too little shared memory for head_dim {width}",
        ),
    )


def _multiples(call: Call, step: int) -> tuple[bool, str]:
    widths = widths_of(call)
    return any(size % step for size in widths), "head dims are {} and {}; takes multiples of {}".format(*widths, step)


def sdpa_efficient(call: Call, _versions: Versions) -> Reasons:
    yield from _grid(details_of(call))
    yield from failed(
        _sdpa_range(call.device),
        (
            call.dtype == torch.bfloat16 and _major(call.device) < 8,
            f"dtype is bfloat16, which {call.device.arch} lacks",
        ),
        _multiples(call, 4 if call.dtype == torch.float32 else 8),
    )


def sdpa_cudnn(call: Call, versions: Versions) -> Reasons:
    details, version, widths, is_roomy = (
        details_of(call),
        versions["cudnn"],
        widths_of(call),
        _major(call.device) in (9, 10),
    )
    # Later releases of PyTorch refuse more. What this one also takes on Hopper has been checked there.
    is_lenient = is_before(versions["torch"], "2.12") and call.device.tensor_cores == "wgmma"
    is_wide_pair = is_roomy and widths == (192, 128) and not is_before(version, "9.11")
    is_wide = is_roomy and not is_before(version, "9.23") and (not call.needs_grad or widths == (256, 256))
    widest = 256 if is_wide or (is_lenient and not is_before(version, "9.10")) else 128
    yield from _grid(details)
    yield from failed(
        _sdpa_range(call.device),
        _multiples(call, 8),
        (
            max(widths) > widest and not is_wide_pair,
            "head dims are {} and {}; cuDNN {} has no kernel that wide for this call".format(*widths, version),
        ),
        (details.keys == 1, "takes more than one key"),
        (details.deterministic, "is not deterministic, as PyTorch's deterministic mode asks"),
        (details.dropout * 16 % 1 and not is_lenient, f"dropout is {details.dropout}; takes multiples of 1/16"),
        (details.dropout and details.queries == 1, "does not take dropout with one query"),
        (
            details.dropout and Version("9.11.0") < version < Version("9.14"),
            _too_old("cudnn", version, "dropout", "<=9.11.0 or >=9.14"),
        ),
    )


def flex(call: Call, _versions: Versions) -> Reasons:
    """It is held to what compiled and was right in torch 2.11."""
    width, details, used = widths_of(call)[0], details_of(call), set(call.features)
    is_stored, lengths = bool({"dense_mask", "structured_mask", "sequences"} & used), (details.queries, details.keys)
    yield from _grid(details)
    yield from failed(
        # A wider kernel may ask for more shared memory than even an H100 has.
        (not 16 <= width <= 128, f"head_dim is {width}; takes 16 to 128"),
        (is_stored and 1 in lengths, "takes a mask or sequences only with more than one query and key"),
        (
            details.traced and (is_stored or "alibi" in used or 0 in lengths),
            "under torch.compile it takes no mask, sequences, ALiBi or open lengths",
        ),
    )


def cudnn_flex(call: Call, _versions: Versions) -> Reasons:
    details = details_of(call)
    yield from _grid(details)
    yield from failed(
        (
            not details.is_prepared or details.mask not in ("documents", "Slices", "Intervals"),
            "takes only Slices or Intervals in a masks.Prepared, since its plan waits for the device",
        ),
        (details.traced, "torch.compile cannot trace it"),
    )


def flashinfer(call: Call, _versions: Versions) -> Reasons:
    return failed(
        ("window" in call.features and "causal" not in call.features, "takes a window only together with causal"),
        (details_of(call).traced, "torch.compile cannot trace it"),
    )


def flashmla(call: Call, _versions: Versions) -> Reasons:
    return failed((_major(call.device) not in (9, 10), f"has no kernels for {call.device.arch}"))


def fastvideo(call: Call, _versions: Versions) -> Reasons:
    if call.needs_grad and call.device.tensor_cores != "wgmma":
        yield "gradients are needed; without wgmma its backward rounds the scaled keys, and is far off for large scores"
