"""Alternating timings. A GPU slows as it warms, so only contenders that take turns can be compared."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Work = Callable[[], object]
Reading = Callable[[], float]

_GRAPH_BELOW = 1e-3  # seconds; a shorter call is replayed from a CUDA graph, so that the host drops out
_HOST_BOUND_BELOW = 2e-2  # seconds that a slow host may take to launch such a call
_CLOCK = 2e9  # a GPU's, roughly
_TURN = 4e-3  # seconds of device work in one turn
_EVICTOR_BYTES = 2**28  # several times any L2
_HOST_CALLS = 200  # few enough that the launch queue never fills


def _device_turn(work: Work, calls: int) -> Reading:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()

    def read() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls

    return read


def _cold_timer(work: Work, evictor: torch.Tensor) -> Callable[[], Reading]:
    def take_turn() -> Reading:
        evictor.zero_()
        return _device_turn(work, 1)

    return take_turn


def _repeated(work: Work, calls: int) -> Work:
    def run() -> None:
        for _ in range(calls):
            work()

    return run


def _device_timer(work: Work, replays: bool) -> Callable[[], Reading]:
    once = min(_device_turn(work, 1)() for _ in range(2))
    if replays and _GRAPH_BELOW <= once < _HOST_BOUND_BELOW:
        # That may be the host's time. While the device idles, the host queues the whole call.
        torch.cuda._sleep(round(3 * once * _CLOCK))
        once = min(once, _device_turn(work, 1)())
    calls = max(1, round(_TURN / once))
    turn = _repeated(work, calls)
    if replays and once < _GRAPH_BELOW:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            turn()
        turn = graph.replay
    return lambda: _device_turn(turn, calls)


def _host_timer(work: Work, device: torch.device) -> Callable[[], Reading]:
    calls = _HOST_CALLS if device.type == "cuda" else 1

    def take_turn() -> Reading:
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        _repeated(work, calls)()
        seconds = (time.perf_counter() - start) / calls
        return lambda: seconds

    return take_turn


def median_seconds(
    contenders: Mapping[str, Work],
    device: torch.device,
    rounds: int,
    *,
    host_time: bool = False,
    replays: bool = True,
    flushes: bool = False,
) -> dict[str, float]:
    """Each contender's time a call. All must have run once already. One more round comes first and is dropped."""
    if device.type != "cuda" or host_time:
        timers = {name: _host_timer(work, device) for name, work in contenders.items()}
    elif flushes:
        evictor = torch.empty(_EVICTOR_BYTES, dtype=torch.uint8, device=device)
        timers = {name: _cold_timer(work, evictor) for name, work in contenders.items()}
    else:
        timers = {name: _device_timer(work, replays) for name, work in contenders.items()}
    readings = [{name: take_turn() for name, take_turn in timers.items()} for _ in range(rounds + 1)][1:]
    return {name: statistics.median(each[name]() for each in readings) for name in contenders}
