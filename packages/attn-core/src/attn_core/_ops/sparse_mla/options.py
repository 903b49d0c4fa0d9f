"""The groups in which `sparse_mla` takes its arguments."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from attn_core.plugin import caches, checks


@dataclass(frozen=True)
class KVPool:
    """Cached rows, each both key and value, and which of them each query sees."""

    cache: Tensor
    """[slots, D], [slots, 1, D] or [pages, P, 1, D] in q's dtype; or bytes, [pages, P, 1, bytes a row]."""
    indices: Tensor
    """int32 [T, M] or [B, S, M]: slots, in any order. One out of range is ignored; one listed twice counts twice."""
    lengths: Tensor | None = None
    """int32 [T], [B, S] or [B]: how many leading indices are used; by default all M."""
    layout: str | None = None
    """The name of the layout of a cache of bytes, such as "v4.1". Only "v4" and "v3.2" can be told without it."""


@dataclass(frozen=True)
class QueryRope:
    """Each head of q is divided by its root mean square, and then its last channels are rotated in adjacent pairs."""

    positions: Tensor
    """int64, one for each query. A negative one marks a query that is ready. One beyond the table gives NaN."""
    cos_sin: Tensor
    """fp32 [positions, R]: the R / 2 cosines of each position, then its sines."""
    eps: float = 1e-6
    norm: bool = True
    """With False q is only rotated, as in V4.1."""


def words_of_head(name: str, block: int) -> int:
    """How many int32 hold a head's exponents."""
    if not checks.is_int(block) or block not in (32, caches.OUTPUT_BLOCK):
        raise ValueError(f"{name} is {block!r}; it takes 32 or {caches.OUTPUT_BLOCK}")
    return caches.VALUE_DIM // block // 4


@dataclass(frozen=True)
class Fp8Output:
    """The output is rotated back, and stored as e4m3 with a power-of-two scale for every `block` channels."""

    values: Tensor
    """float8_e4m3fn [T, groups, heads in a group x 512]."""
    scales: Tensor
    """int32 [T, groups, channels of a group / block / 4]: four exponents a word, biased by 127, the first lowest."""
    positions: Tensor
    """int64, one for each query. A negative one rotates nothing, and one beyond the table gives NaN codes."""
    cos_sin: Tensor
    keep_out: bool = False
    """Also produce the ordinary output, which is not rotated. Passing `out` implies it."""
    block: int = caches.OUTPUT_BLOCK
    """128, or 32 as in V4.1."""

    @staticmethod
    def allocate(
        q: Tensor,
        groups: int,
        positions: Tensor,
        cos_sin: Tensor,
        *,
        keep_out: bool = False,
        block: int = caches.OUTPUT_BLOCK,
    ) -> "Fp8Output":
        """Buffers for the queries q, laid out for a grouped FP8 GEMM: group-major, with token-major scales."""
        checks.check_tensor("q", q, checks.FLOATS, None)
        if q.ndim < 3 or not checks.is_int(groups) or groups < 1 or q.shape[-2] % groups:
            raise ValueError(f"groups is {groups!r}; it takes a divisor of the heads of q, {tuple(q.shape)}")
        rows, heads = q.shape[:-2].numel(), q.shape[-2] // groups
        words = heads * words_of_head("block", block)
        values = q.new_empty(groups, rows, heads * caches.VALUE_DIM, dtype=torch.float8_e4m3fn).transpose(0, 1)
        scales = q.new_empty(groups, words, (rows + 3) // 4 * 4, dtype=torch.int32)[..., :rows].permute(2, 0, 1)
        return Fp8Output(values, scales, positions, cos_sin, keep_out, block)


@dataclass(frozen=True)
class Signals:
    """int32 flags on q's device that let the call overlap with a producer and a consumer. 0 means not ready."""

    _: KW_ONLY
    q_ready: Tensor | None = None
    """Nothing of query t, its indices and cache rows included, is read before flag t // rows_per_flag is raised."""
    status: Tensor | None = None
    """One zeroed element, needed with `q_ready`. A wait that runs out leaves its flag's number plus 1 there."""
    rows_per_flag: int = 1
    ready_rows: int = 0
    """So many leading queries do not wait."""
    timeout: float = 10.0
    """Seconds that one wait may last. After one has run out, nothing waits and no flag is raised."""
    o_ready: Tensor | None = None
    """2 T elements. Elements 2 t and 2 t + 1 are both raised once all results of query t are stored."""

    def check(self) -> None:
        """Raise TimeoutError if a wait has run out, in which case the results are void. This waits for the device."""
        if self.status is not None and (flag := int(self.status.item())):
            raise TimeoutError(f"q_ready[{flag - 1}] was not raised within {self.timeout:g} s; the results are void")

    def reset(self) -> None:
        """Zero the flags and the status, on the current stream."""
        for flags in (self.q_ready, self.o_ready, self.status):
            if flags is not None:
                flags.zero_()
