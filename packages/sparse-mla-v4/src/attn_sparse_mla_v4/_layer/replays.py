"""Short steps keep the host far longer than the GPU, so a layer's launches are captured once for each shape of step."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from attn_core.plugin import checks, choice_key
from attn_sparse_mla_v4._layer.state import V4State
from attn_sparse_mla_v4._layer.streams import is_captured, stream_beside

MOST_SHAPES, _MOST_TOKENS = 32, 2048
Work = Callable[[Tensor], Tensor]


@dataclass
class _Shape:
    rows: Tensor
    """Every layer's graph reads its input here, and leaves its output."""
    layers: dict[int, tuple[Hashable, torch.cuda.CUDAGraph | None]] = field(default_factory=dict)
    """What each layer's latest call depended on, and its graph once that call has been repeated."""


class _Graphs:
    """Those of one state on one stream. They run one at a time, so they share their memory."""

    def __init__(self) -> None:
        self._shapes = OrderedDict[Hashable, _Shape]()

    def run(self, step: Hashable, layer: int, conditions: Hashable, work: Work, x: Tensor) -> Tensor:
        shape = self._shape(step, x)
        earlier, graph = shape.layers.get(layer, (None, None))
        if earlier != conditions:  # this call also loads the kernels, and raises what there is to raise
            out = work(x)
            shape.layers[layer] = conditions, None
            return out
        if graph is None:
            graph = self._captured(work, shape.rows)
            shape.layers[layer] = conditions, graph
        shape.rows.copy_(x)
        graph.replay()
        return shape.rows.clone()

    def _shape(self, step: Hashable, x: Tensor) -> _Shape:
        if step not in self._shapes:
            with torch.inference_mode(False):
                self._shapes[step] = _Shape(torch.empty(x.shape, dtype=x.dtype, device=x.device))
        self._shapes.move_to_end(step)
        if len(self._shapes) > MOST_SHAPES:
            self._shapes.popitem(last=False)
        return self._shapes[step]

    def _captured(self, work: Work, rows: Tensor) -> torch.cuda.CUDAGraph:
        """Not with `torch.cuda.graph`, which waits for the device and empties the allocator's cache."""
        pools = (graph.pool() for shape in self._shapes.values() for _, graph in shape.layers.values() if graph)
        stream = stream_beside(torch.cuda.current_stream(rows.device), "capture")
        with _capturing, torch.cuda.stream(stream), torch.inference_mode(False), torch.no_grad():
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(next(pools, None), capture_error_mode="thread_local")
            try:
                rows.copy_(work(rows))
            finally:
                graph.capture_end()
        return graph


_capturing = threading.Lock()
# Not a part of the state, which can be copied and pickled.
_graphs = weakref.WeakKeyDictionary[V4State, dict[torch.cuda.Stream, _Graphs]]()


def applies(state: V4State, x: Tensor) -> bool:
    """Whether the step is short, and nothing needs to see its launches."""
    return (
        not torch.compiler.is_compiling()
        and state._graphs
        and type(x) is Tensor
        and x.is_cuda
        and len(x) <= _MOST_TOKENS
        and state._current().plan.ring_slots is None
        and not (is_captured(x) or torch._C._len_torch_dispatch_stack() or checks.checks_contents())
    )


def run(state: V4State, layer: int, weights: Hashable, work: Work, x: Tensor) -> Tensor:
    """`work(x)`, from a graph once the layer has served a step with the same counts and `weights`."""
    plan, stream = state._current().plan, torch.cuda.current_stream(x.device)
    step = tuple((each.tokens.stop, each.block_table.shape[0]) for each in plan.runs)
    conditions = weights, choice_key()
    return _graphs.setdefault(state, {}).setdefault(stream, _Graphs()).run(step, layer, conditions, work, x)
