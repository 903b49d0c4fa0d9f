"""Argument checks that the ops share. Each error names the argument, its value and what is accepted."""

import math
import numbers
import operator
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from attn_core._dispatch import settings
from attn_core._dispatch.errors import one_of as one_of
from attn_core._dispatch.errors import short_name as short_name

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
BLOCK_SIZES, INTEGERS = (64, 128, 256), (torch.int32, torch.int64)
_AUTOCAST_DEVICES = ("cuda", "cpu", "mps", "xpu")


def is_int(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def is_real(value: object) -> bool:
    return isinstance(value, (float, int, torch.SymFloat, numbers.Real)) and not isinstance(value, bool)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it takes True or False")


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} has type {type(value).__name__}; it takes a torch.Tensor")
    if value.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {short_name(value.dtype)}; it takes {one_of(dtypes)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on device {value.device}; it must be on q's device, {device}")


def can_read(x: Tensor) -> bool:
    return not (x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def checks_contents() -> bool:
    return not torch.compiler.is_compiling() and settings.switch("ATTN_CHECK")


def reads_contents(x: Tensor) -> bool:
    """Whether to check what a tensor holds: always on the CPU, where that costs no wait."""
    return not torch.compiler.is_compiling() and (x.is_cpu or settings.switch("ATTN_CHECK")) and can_read(x)


def check_range(name: str, values: Tensor, low: int, high: int, used: Tensor | bool = True) -> None:
    bad = (((values < low) | (values > high)) & used).nonzero()
    if len(bad):
        where = bad[0].tolist()
        raise ValueError(f"{name}{where} is {values[tuple(where)].item()}; it takes {low} to {high}")


def _bytes_spanned(x: Tensor) -> int:
    if x.is_contiguous():  # as every empty tensor is
        return x.nbytes
    strides = x.stride()
    return (sum(map(operator.mul, x.shape, strides)) - sum(strides) + 1) * x.itemsize


def check_addresses(arguments: Mapping[str, Tensor | None], aligned: Collection[str], written: Collection[str]) -> None:
    """The checks that need real tensors, and so cannot be traced. `custom_op` makes them for a record's marks."""
    spans = []
    for name, x in arguments.items():
        if x is not None and (size := _bytes_spanned(x)):
            start = x.data_ptr()
            if start % 16 and name in aligned:
                raise ValueError(f"{name} starts {start % 16} bytes past a multiple of 16; it must be at one")
            spans.append((name, start, start + size))
    for name, start, end in spans:
        if name not in written:
            continue
        for other, other_start, other_end in spans:
            if start < other_end and other_start < end and other != name:
                raise ValueError(f"{name} overlaps {other} in memory; it takes a range of its own")


def check_activation(name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> None:
    check_tensor(name, value, dtypes, device)
    if value.ndim != 4:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}; it takes 4 dimensions, [batch, tokens, heads, head_dim]"
        )
    if value.stride(3) != 1 and value.shape[3] > 1 and value.numel():
        raise ValueError(f"{name} has strides {value.stride()}; its last stride must be 1, so call .contiguous()")


def autocast(value: Tensor) -> Tensor:
    """Under autocast, cast as PyTorch's own attention does."""
    if is_autocast(value) and value.dtype in FLOATS[:3]:
        return value.to(torch.get_autocast_dtype(value.device.type))
    return value


def is_autocast(value: object) -> bool:
    # torch.amp.is_autocast_available would be more general, but torch.compile cannot trace it in 2.11.
    return (
        isinstance(value, Tensor)
        and value.device.type in _AUTOCAST_DEVICES
        and torch.is_autocast_enabled(value.device.type)
    )


def autocast_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (autocast(q), autocast(k), autocast(v)) if torch._C._is_any_autocast_enabled() else (q, k, v)


def check_qkv(q: Tensor, k: Tensor, v: Tensor, *, any_value_dim: bool = False, any_batch: bool = False) -> None:
    check_activation("q", q, FLOATS, None)
    dtypes, device = (q.dtype,), q.device
    check_activation("k", k, dtypes, device)
    check_activation("v", v, dtypes, device)

    batch, _, heads, dim = q.shape
    k_batch, keys, kv_heads, k_dim = k.shape
    batch = k_batch if any_batch else batch
    if dim == 0:
        raise ValueError(f"q has shape {tuple(q.shape)}; its head_dim must be at least 1")
    if k_batch != batch or k_dim != dim:
        raise ValueError(
            f"k has shape {tuple(k.shape)}; it takes q's batch and head_dim, [{batch}, tokens, heads, {dim}]"
        )
    v_shape = v.shape
    if v_shape != (batch, keys, kv_heads, v_shape[3] if any_value_dim else dim):
        last = "any" if any_value_dim else dim
        raise ValueError(f"v has shape {tuple(v_shape)}; it takes k's, [{batch}, {keys}, {kv_heads}, {last}]")
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"k and v have {kv_heads} heads; that must divide q's {heads} heads")


def checked_scale(scale: float | None, head_dim: int) -> float:
    if scale is None:
        return 1 / math.sqrt(head_dim)
    if not is_real(scale):
        raise TypeError(f"scale is {scale!r}; it takes a number, or None for head_dim ** -0.5")
    if not 0 < scale < math.inf:
        raise ValueError(f"scale is {scale}; it takes a finite number above 0")
    return float(scale)


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        wanted = "a torch.Tensor" if kind is Tensor else f"an {kind.__module__.partition('.')[0]}.{kind.__name__}"
        raise TypeError(f"{name} has type {type(value).__name__}; it takes {wanted}")


def check_count(name: str, value: int | None, lowest: int, bits: int = 31) -> None:
    if value is None or not is_int(value) or not lowest <= value < 2**bits:
        raise ValueError(f"{name} is {value!r}; it takes an int from {lowest}, below 2**{bits}")


def check_number(name: str, value: float) -> None:
    if not is_real(value) or not 0 <= value < math.inf:
        raise ValueError(f"{name} is {value!r}; it takes a finite number from 0")


def check_shape(name: str, x: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if tuple(x.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it takes {meaning}, {shape}")


def check_rotary_table(name: str, cos_sin: Tensor, channels: int) -> None:
    if cos_sin.ndim != 2 or not cos_sin.numel() or cos_sin.shape[1] % 2 or cos_sin.shape[1] > channels:
        raise ValueError(
            f"{name} has shape {tuple(cos_sin.shape)}; it takes [positions, R], with an even R up to {channels}"
        )


def check_rows_are_aligned(name: str, x: Tensor) -> None:
    sizes, strides, step = x.shape, x.stride(), 16 // x.element_size()
    is_misaligned = strides[-1] != 1
    for axis in range(len(sizes) - 1):
        is_misaligned = is_misaligned or (sizes[axis] > 1 and strides[axis] % step != 0)
    if is_misaligned and x.numel():
        raise ValueError(f"{name} has strides {strides}; the last must be 1, and the others multiples of {step}")


def check_writable(name: str, x: Tensor) -> None:
    """Each axis must step over all those of smaller stride, or else two elements could share an address."""
    if x.is_contiguous():  # as every empty tensor is
        return
    axes = [(stride, size) for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    for number, (stride, _) in enumerate(axes):
        if stride <= sum(other * (size - 1) for i, (other, size) in enumerate(axes) if i != number and other <= stride):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)} and strides {x.stride()}; its elements must not overlap"
            )


def check_flags(name: str, flags: Tensor, count: int, device: torch.device) -> None:
    check_tensor(name, flags, (torch.int32,), device)
    if flags.numel() < count or not flags.is_contiguous():
        raise ValueError(f"{name} has shape {tuple(flags.shape)}; it takes at least {count} contiguous elements")


def checked_block_size(block_size: int) -> int:
    if not is_int(block_size) or block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size is {block_size!r}; it takes {one_of(BLOCK_SIZES)}")
    return operator.index(block_size)


def as_int32(values: Tensor) -> Tensor:
    """With a contiguous last axis. A value beyond 32 bits stays out of range instead of wrapping."""
    if values.dtype != torch.int32:
        values = values.clamp(-1, 2**31 - 1).int()
    return values if values.stride(-1) == 1 else values.contiguous()


def checked_max_sms(max_sms: int | None) -> int:
    """0 stands for all."""
    if max_sms is not None:
        check_count("max_sms", max_sms, 1)
    return int(max_sms or 0)
