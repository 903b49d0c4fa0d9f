"""A second stream, inside a CUDA graph."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch


def is_captured(x: torch.Tensor) -> bool:
    return x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


class SideStream:
    """In a CUDA graph, the short kernels run beside the GEMMs that read the large weights.

    Whatever a branch reads must be kept until `join`.
    """

    def __init__(self, x: torch.Tensor) -> None:
        self._streams = (torch.cuda.current_stream(x.device), _side_stream(x.device)) if is_captured(x) else None

    def branch(self) -> AbstractContextManager[object]:
        """What it holds follows all work so far."""
        if self._streams is None:
            return nullcontext()
        self._streams[1].wait_stream(self._streams[0])
        return torch.cuda.stream(self._streams[1])

    def join(self) -> None:
        if self._streams is not None:
            self._streams[0].wait_stream(self._streams[1])


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
