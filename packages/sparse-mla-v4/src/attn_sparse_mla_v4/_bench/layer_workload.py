"""One step of a CSA layer with random weights, after contexts of random content."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attn_core import use_backend
from attn_core.plugin.bench import relative_error
from attn_sparse_mla_v4 import V4Attention, V4Config, V4State, insert_rows
from attn_sparse_mla_v4._layer import checkpoint, pages, steps
from attn_sparse_mla_v4._layer.config import CSA

# Two quantisers follow attention. At each, a rounding error moves a few codes by a whole step of 6 to 12%.
ERROR_LIMIT = 0.05
_LEAST_SHARED = 0.9  # of a selection, with the reference's


class _Selecting(steps.Step):
    """Keeps its own selection, and goes on with another if it is given one."""

    own: torch.Tensor
    given: torch.Tensor | None = None

    def _selection(self, *arguments: Any) -> torch.Tensor:
        self.own = super()._selection(*arguments)
        return self.own if self.given is None else self.given


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> Any:
        if not op.is_view and "empty" not in op.name():
            self.calls.append(partial(op, *args, **kwargs or {}))
        return op(*args, **kwargs or {})


class LayerWorkload:
    """Each chunk is the tokens that its sequence has already, and its new ones."""

    def __init__(self, config: V4Config, chunks: Sequence[tuple[int, int]], device: torch.device) -> None:
        self.config = config = replace(config, ratios=(CSA,))
        self.layer, ends = V4Attention(config, 0, device=device), [sum(chunk) for chunk in chunks]
        self.layer.load_checkpoint(checkpoint.random_checkpoint(config, 0, device))
        tokens = sum(count for _, count in chunks)
        self.state = V4State(
            config,
            sequences=len(chunks),
            pages=sum(map(pages.pages_for, ends)),
            max_length=max(ends),
            max_batch=tokens,
            device=device,
        )
        normal = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
        _, window, (main, index) = self.state._memory.layers[0]
        for rows, channels in ((window, 512), (main.entries, 512), (index.entries, 128)):
            slots = torch.arange(len(rows.cache) * rows.page_size, device=device)
            insert_rows(rows.cache, slots, normal(len(slots), channels, dtype=torch.bfloat16))
        for tail in (main.tail.cache, index.tail.cache):
            tail.copy_(normal(tail.shape))
        self.state._extend(dict(enumerate(before for before, _ in chunks)), 0)
        self.state.advance(dict(enumerate(count for _, count in chunks)))
        self.x = normal(tokens, config.hidden_size, dtype=torch.bfloat16)

    def run(self) -> torch.Tensor:
        return self.layer(self.x, self.state)

    def calls(self) -> list[Any]:
        """The step's ops, each with its arguments."""
        with _Recorder() as recorder:
            self.run()
        return recorder.calls

    def selection(self) -> torch.Tensor:
        (step := _Selecting(self.state, 0, self.layer._weights())).run(self.x)
        return step.own

    def error(self, out: torch.Tensor, selection: torch.Tensor) -> float:
        """Rounding changes a selection near its cut-off. So the reference checks that first, and then takes it."""
        step = _Selecting(self.state, 0, self.layer._weights())
        step.given = selection = selection.int().where(selection >= 0, 2**30).sort().values
        with use_backend("reference"):
            exact = step.run(self.x)
        wanted = step.own.contiguous()
        found = selection.gather(1, torch.searchsorted(selection, wanted).clamp(max=selection.shape[1] - 1)) == wanted
        return relative_error(out, exact) if found.sum() >= _LEAST_SHARED * (wanted >= 0).sum() else 1.0


def captured(run: Callable[[], Any]) -> Callable[[], Any]:
    """Replays the call from a CUDA graph, so that no number of launches makes it wait for the host."""
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()

    def replay() -> Any:
        graph.replay()
        return result

    replay.__wrapped__ = run  # type: ignore[attr-defined]  # keeps the tensors that the graph reads
    return replay
