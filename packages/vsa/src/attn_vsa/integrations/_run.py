"""One model's run with `approximate_attention`: which calls stay dense, what is carried, and what is reported."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from attn_core import use_backend
from attn_core.plugin import checks
from attn_vsa._approximate import approximate_attention, checked_budget
from attn_vsa._ops.approximate.args import Approximation
from attn_vsa.integrations import _text_masks
from attn_vsa.integrations._report import Entry, Report

MIN_TOKENS = 12288


def layer_numbers(layers: int | Collection[int], count: int) -> set[int]:
    """From `dense_layers`, for a model with so many."""
    given = cast(Any, layers)
    numbers = range(given) if checks.is_int(given) and given >= 0 else given
    is_collection = isinstance(numbers, (range, list, tuple, set, frozenset))
    if not is_collection or not all(checks.is_int(n) and -count <= n < count for n in numbers):
        raise ValueError(
            f"dense_layers is {layers!r}; it takes a number of first layers from 0 to {count}, "
            f"or a list of indices from {-count} to {count - 1}"
        )
    return {n % count for n in numbers}


@dataclass(frozen=True)
class Settings:
    max_error: float | None
    density: float | None
    dense_steps: int | float
    min_tokens: int
    regroup_steps: int
    backend: str | None = None

    def __post_init__(self) -> None:
        checked_budget(self.max_error, self.density)
        steps = self.dense_steps
        if not checks.is_real(steps) or not 0 <= steps <= (torch.inf if checks.is_int(steps) else 1):
            raise ValueError(
                f"dense_steps is {steps!r}; it takes an int from 0, or a share of the steps from 0.0 to 1.0"
            )
        checks.check_count("min_tokens", self.min_tokens, 0)
        checks.check_count("regroup_steps", self.regroup_steps, 1)
        with use_backend(self.backend):  # raises for an unknown name
            pass

    def is_dense_step(self, step: int, steps: int) -> bool:
        return step < (self.dense_steps if checks.is_int(self.dense_steps) else round(self.dense_steps * steps))


class Layout(NamedTuple):
    grid: tuple[int, ...] | None = None
    prefix: int = 0
    suffix: int = 0


class Run:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.restart()

    def restart(self) -> None:
        self._step, self._is_last_step = -1, False
        self._entries: list[tuple[Entry, Tensor | None]] = []
        self._calls: Counter[int] = Counter()
        self._states: dict[tuple[int, int], tuple[int, object, Approximation]] = {}
        self._lengths: dict[object, _text_masks.Lengths | None] = {}

    def begin_pass(self, step: int, steps: int | None) -> None:
        if step != self._step:
            self._calls.clear()
        self._step, self._is_last_step = step, step + 1 == steps
        self._lengths.clear()

    def note_dense(self, layer: int, reason: str) -> None:
        self._entries.append((Entry(self._step, layer, reason), None))

    def _text_lengths(self, mask: Tensor | None, q: Tensor, layout: Layout, name: object) -> _text_masks.Lengths | None:
        if mask is None:
            return _text_masks.Lengths()
        key = (name, mask.shape, layout)
        if name is None or key not in self._lengths:
            self._lengths[key] = _text_masks.lengths_of(mask, q.shape[0], q.shape[1], layout.prefix, layout.suffix)
        return self._lengths[key]

    def attend(
        self,
        layer: int,
        qkv: tuple[Tensor, Tensor, Tensor],
        mask: Tensor | None,
        scale: float | None,
        layout: Layout,
        mask_name: object = None,
    ) -> Tensor | None:
        """On [B, L, H, D]. None asks the caller to run dense. Within a pass, masks with one name are read only once."""
        (q, k, v), settings = qkv, self.settings
        if (lengths := self._text_lengths(mask, q, layout, mask_name)) is None:
            self.note_dense(layer, "a mask that is more than padded text")
            return None

        # A layer's calls within a step, such as the two of guidance, each carry a state of their own.
        key, kind = (layer, self._calls[layer]), (q.shape, k.shape, q.device, layout)
        self._calls[layer] += 1
        since, earlier_kind, state = self._states.pop(key, (0, None, None))
        if earlier_kind != kind or self._step >= since + settings.regroup_steps:
            since, state = self._step, None
        out, state = approximate_attention(
            q,
            k,
            v,
            max_error=settings.max_error,
            density=settings.density,
            scale=scale,
            state=state,
            return_state=True,
            backend=settings.backend,
            **layout._asdict(),
            **lengths._asdict(),
        )
        if self._step + 1 < since + settings.regroup_steps and not self._is_last_step:
            self._states[key] = since, kind, state
        figures = torch.stack([state.density.mean(), state.error.max()])
        self._entries.append((Entry(self._step, layer, None, 1, 0, *layout), figures))
        return out

    def report(self) -> Report:
        def read(entry: Entry, figures: Tensor | None) -> Entry:
            return entry if figures is None else entry._replace(density=figures[0].item(), error=figures[1].item())

        return Report([read(*each) for each in self._entries])
