"""Suites for `attention`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attn_core import AttentionArgs, attention, masks
from attn_core.plugin import Race, Suite
from attn_sm120_fwd import prepare_mask
from attn_sm120_fwd._backends.mma import forward, tiling

_TOKENS, _DOCUMENT, _WINDOW, _OURS = 16384, 2048, 1024, "sm120.mma"
_CELLS = [
    (*heads, length, causal)
    for heads in ((128, 16, 2), (64, 32, 32))
    for causal in (False, True)
    for length in (512, 2048, 8192)
]
_SM120_BYTES = 100 * 1024


class _Workload:
    def __init__(
        self,
        device: torch.device,
        batch: int,
        queries: int,
        keys: int,
        dim: int = 128,
        heads: int = 16,
        kv_heads: int = 2,
    ) -> None:
        normal = partial(
            torch.randn, device=device, dtype=torch.bfloat16, generator=torch.Generator(device).manual_seed(0)
        )
        self.qkv = (
            normal(batch, queries, heads, dim),
            normal(batch, keys, kv_heads, dim),
            normal(batch, keys, kv_heads, dim),
        )
        q, k, v = (x.transpose(1, 2) for x in self.qkv)
        self.by_head = q, k, v

    def ours(self, **options: Any) -> Tensor:
        return attention(*self.qkv, **options, backend=_OURS)

    def sdpa(self, **options: Any) -> Tensor:
        return scaled_dot_product_attention(*self.by_head, **options, enable_gqa=True).transpose(1, 2)

    def race(self, label: str, contenders: Mapping[str, Callable[[], Tensor]], cells: float, **options: Any) -> Race:
        """Results are checked on the last sequence's last head."""
        exact = attention(*(x[-1:, :, -1:].float() for x in self.qkv), **options, backend="reference")
        return Race(
            label=label,
            contenders=contenders,
            error=lambda _, out: float((out[-1:, :, -1:] - exact).norm() / exact.norm()),
            flops=4 * self.qkv[0].shape[2:].numel() * cells,
        )


def _dense_race(
    dim: int, heads: int, kv_heads: int, length: int, causal: bool, device: torch.device, is_padded: bool
) -> Race:
    workload, real = (
        _Workload(device, _TOKENS // length, length, length, dim, heads, kv_heads),
        tiling.machine_of(device),
    )
    machine = tiling.Machine(real.sms, _SM120_BYTES, real.shared_bytes) if is_padded else real

    def ours() -> Tensor:
        return forward.Launch.of(AttentionArgs.checked(*workload.qkv, causal=causal)).run(machine)[0]

    def flash() -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return workload.sdpa(is_causal=causal)

    label = f"D {dim}, heads {heads}/{kv_heads}, S {length}{', causal' * causal}"
    return workload.race(label, {_OURS: ours, "fa2": flash}, _TOKENS * length / (1 + causal), causal=causal)


def dense(device: torch.device) -> Suite:
    return Suite.of(partial(_dense_race, is_padded=False), _CELLS, device, "FA2 is PyTorch's flash backend.")


def padded(device: torch.device) -> Suite:
    return Suite.of(partial(_dense_race, is_padded=True), _CELLS, device, "FA2 is not padded.")


def _mask_race(is_window: bool, builds: bool, device: torch.device) -> Race:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    workload, offsets = (
        _Workload(device, 1, _TOKENS, _TOKENS),
        torch.arange(0, _TOKENS + 1, _DOCUMENT, device=device).int(),
    )

    def is_visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i - j < _WINDOW if is_window else i // _DOCUMENT == j // _DOCUMENT)

    def our_mask() -> dict[str, Any]:
        return {"window": (_WINDOW - 1, 0)} if is_window else {"mask": masks.documents(offsets)}

    flex = torch.compile(flex_attention, dynamic=False)
    # At this size, compiling the builder too takes longer than the whole suite.
    their_mask = partial(create_block_mask, is_visible, None, None, _TOKENS, _TOKENS, device)
    blocks = their_mask()
    made = our_mask() if is_window else {"mask": prepare_mask(masks.documents(offsets), *workload.qkv[:2])}
    contenders = {
        _OURS: lambda: workload.ours(**our_mask() if builds else made),
        "flex": lambda: flex(
            *workload.by_head, block_mask=their_mask() if builds else blocks, enable_gqa=True
        ).transpose(1, 2),
    }
    if not is_window:
        batch = [x.view(-1, _DOCUMENT, *x.shape[2:]) for x in workload.qkv]
        contenders["causal batch"] = lambda: attention(*batch, causal=True, backend=_OURS).flatten(0, 1)[None]
    label = f"{'window of 1024' if is_window else '8 causal documents of 2048'}{', with building the mask' * builds}"
    cells = _WINDOW * (_TOKENS - _WINDOW / 2) if is_window else _TOKENS * _DOCUMENT / 2
    return workload.race(label, contenders, cells, **our_mask())


masked = partial(Suite.of, _mask_race, [(window, builds) for builds in (False, True) for window in (False, True)])


def _step_race(device: torch.device) -> Race:
    workload, mask = _Workload(device, 1, 12, 4096), masks.multi_token_step(4090, 4084, device=device)
    dense_mask = masks.dense(mask, 12, 4096)
    contenders = {_OURS: partial(workload.ours, mask=mask), "sdpa": partial(workload.sdpa, attn_mask=dense_mask)}
    return workload.race("12 queries, 4096 keys, heads 16/2", contenders, int(dense_mask.sum()), mask=mask)


def step(device: torch.device) -> Suite:
    return Suite(
        races=[partial(_step_race, device)],
        notes=["We class the mask's tiles in every call. SDPA's dense mask is given."],
    )
