"""What the pipeline's suites share."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from attn_core.plugin import Race, Suite
from attn_sparse_mla_v4._bench import peers

Shapes = Iterable[tuple[Any, ...]]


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


def suite_of(race: Callable[..., Race], shapes: Shapes, device: torch.device, *notes: str) -> Suite:
    return Suite(races=[partial(race, *shape, device) for shape in shapes], notes=notes)


def beside_deep_gemm(race: Callable[..., Race], shapes: Shapes, device: torch.device, *notes: str) -> Suite:
    library, note = peers.find("deep_gemm", "DeepGEMM")
    return suite_of(partial(race, library=library), shapes, device, note, *notes)
