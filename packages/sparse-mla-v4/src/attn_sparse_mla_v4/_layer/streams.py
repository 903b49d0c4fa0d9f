"""Further streams, inside a CUDA graph."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch


def is_captured(x: torch.Tensor) -> bool:
    return x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


@cache
def stream_beside(stream: torch.cuda.Stream, purpose: str) -> torch.cuda.Stream:
    """Each has its own, because cuBLAS keeps a workspace for each stream, which two running graphs must not share."""
    return torch.cuda.Stream(stream.device, priority=-1)


class SideStream:
    """In a CUDA graph, the short kernels run beside the GEMMs that read the large weights.

    Whatever a branch reads must be kept until `join`.
    """

    def __init__(self, x: torch.Tensor, purpose: str) -> None:
        self._stream = stream_beside(torch.cuda.current_stream(x.device), purpose) if is_captured(x) else None
        self._has_branched = False

    def branch(self) -> AbstractContextManager[object]:
        """What it holds follows the current stream's work so far."""
        if self._stream is None:
            return nullcontext()
        self._has_branched = True
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        return torch.cuda.stream(self._stream)

    def join(self) -> None:
        """The current stream waits for the branches."""
        if self._stream is not None and self._has_branched:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
