"""`flash_attn.layers.rotary` in plain PyTorch, which autograd differentiates."""

import torch
from torch import Tensor

from attn_core.plugin import checks

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def check_tables(tables: dict[str, Tensor], x: Tensor) -> None:
    first = next(iter(tables.values()))
    for name, table in tables.items():
        checks.check_tensor(name, table, checks.FLOATS, x.device)
        if table.ndim != 2 or table.shape != first.shape or not table.numel() or 2 * table.shape[1] > x.shape[-1]:
            raise ValueError(f"{name} has shape {tuple(table.shape)}; both take [positions, up to {x.shape[-1] // 2}]")


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels by a right angle."""
    axis = -1 if interleaved else -2
    real, imaginary = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-imaginary, real], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns the first channels of [..., S, H, D], by cos and sin of [..., S, pairs]."""
    cos, sin = ((t.repeat_interleave(2, -1) if interleaved else t.tile(2))[..., None, :] for t in (cos, sin))
    turning, rest = x.tensor_split([cos.shape[-1]], -1)
    return torch.cat([turning * cos + rotate_half(turning, interleaved) * sin, rest], -1)


def rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """In fp32. A position that the tables lack raises on the host, and gives NaN on a device."""
    if checks.reads_contents(positions):
        checks.check_range("the rotary position", positions, 0, len(cos) - 1)
    rows = positions.clamp(0, len(cos) - 1)
    cos = cos[rows].float().masked_fill((rows != positions)[..., None], torch.nan)
    return apply_rotary_emb_torch(x, cos, sin[rows].float(), interleaved).to(x.dtype)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """On [B, S, H, D], or with `cu_seqlens` on [T, H, D]. A sequence's first token stands at its offset."""
    checks.check_tensor("x", x, checks.FLOATS, None)
    check_tables({"cos": cos, "sin": sin}, x)
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x has shape {tuple(x.shape)}; it takes [B, S, H, D], or with cu_seqlens [T, H, D]")
    most = len(cos) - x.shape[1]
    if cu_seqlens is None and not isinstance(seqlen_offsets, Tensor) and not 0 <= seqlen_offsets <= most:
        raise ValueError(f"seqlen_offsets is {seqlen_offsets}; with these tables it takes 0 to {most}")
    positions = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        positions = positions + (seqlen_offsets[:, None] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    else:
        sequence = torch.searchsorted(cu_seqlens[1:-1].long(), positions, right=True)
        shifted = positions - (cu_seqlens[:-1] - seqlen_offsets)[sequence]
        positions = shifted * (positions < cu_seqlens[-1])
    result = rotated(x, positions, cos, -sin if conjugate else sin, interleaved)
    if inplace:
        # Autograd refuses a write to a leaf. This one escapes it, and the result carries the gradient.
        x.data.copy_(result.detach())
    return x if inplace and not result.requires_grad else result


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def _turn_parts(
    packed: Tensor, sizes: list[int], tables: list[tuple[Tensor, Tensor]], interleaved: bool, offsets: int | Tensor
) -> Tensor:
    """Turns the first parts along axis 2 in place, each by its own tables."""
    parts = list(packed.split(sizes, 2))
    for number, (cos, sin) in enumerate(tables):
        part = parts[number] if packed.ndim == 4 else parts[number][:, :, 0]
        parts[number] = apply_rotary_emb(part, cos, sin, interleaved, True, offsets).view_as(parts[number])
    return torch.cat(parts, 2) if parts[0].requires_grad and torch.is_grad_enabled() else packed


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k of [B, S, 3, H, D], or of [B, S, num_heads_q + 2 Hkv, D]."""
    sizes = (
        [1, 1, 1] if qkv.ndim == 5 or num_heads_q is None else [num_heads_q, *[(qkv.shape[2] - num_heads_q) // 2] * 2]
    )
    if qkv.ndim not in ((5,) if num_heads_q is None else (4, 5)) or sum(sizes) != qkv.shape[2]:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)}; it takes [B, S, 3, H, D] or [B, S, num_heads_q + 2 Hkv, D]"
        )
    tables = [(cos, sin), (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)]
    return _turn_parts(qkv, sizes, tables, interleaved, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns k of [B, S, 2, H, D]."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {tuple(kv.shape)}; it takes [B, S, 2, H, D]")
    return _turn_parts(kv, [1, 1], [(cos, sin)], interleaved, seqlen_offsets)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables. With `scale_base` they are XPos's. Models subclass it, and read its attributes."""

    inv_freq: Tensor
    scale: Tensor | None
    _cos_cached: Tensor
    _sin_cached: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        decay = (torch.arange(0, dim, 2, device=device).float() / dim + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else decay, persistent=False)
        self._seq_len_cached = 0
        vars(self).update(_cos_cached=None, _sin_cached=None, _cos_k_cached=None, _sin_k_cached=None)

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return (self.base ** (torch.arange(0, self.dim, 2, device=device).float() / self.dim)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        kept = self._cos_cached
        if kept is not None and seqlen <= self._seq_len_cached and (kept.device, kept.dtype) == (device, dtype):
            return
        with torch.inference_mode(False):
            # A model that was cast to bf16 has rounded its frequencies.
            rates = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
            positions = torch.arange(seqlen, device=device).float()[:, None]
            cos, sin = (positions * rates).cos(), (positions * rates).sin()
            if self.scale is not None and self.scale_base is not None:
                gain = self.scale.float() ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (cos / gain).to(dtype), (sin / gain).to(dtype)
                cos, sin = cos * gain, sin * gain
            self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """In place. With `kv`, the first argument is q. A tensor of offsets needs `max_seqlen`, at least once."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)
