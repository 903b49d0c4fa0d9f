"""Runs a whole engine on one GPU with and without our plugin, and prints how the two compare.

    PYTHONPATH=tools python -m engines.compare {vllm,sglang} {v4,glm} [options]

The engine must be installed. docs/benchmarks/engines.md gives the method.
"""

import argparse
import contextlib
import functools
import itertools
import json
import math
import operator
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, TextIO

from engines import models
from engines.worker import SETUP, Completion, Setup, Tokens

Clock = Callable[[list[Tokens], int], float]
"""The seconds that it takes to continue prompts by so many tokens."""
KERNELS = {
    "our attention": r"sparse_mla_(wide|narrow)",
    "our logits": r"attn::.*index_logits",
    "our top-k": r"attn::.*learned_topk",
    "their attention": r"sparse_attn_fwd|flash_fwd_splitkv_mla|sparse_fwd|FlashAttnFwdSm90",
    "their logits": r"mqa_logits(?!_metadata)",
    "their top-k": (
        r"(?i)top_?k_?per_?row|(persistent|cooperative|filtered)_?topk|topk_(main|transform|packed|persistent|small)"
    ),
}
_CHECKED_LENGTHS, _CHECKED_TOKENS = (9000, 4100, 3000, 2500, 2200, 700, 130), 24
_DECODED_TOKENS, _PROFILED_TOKENS, _TURNS = 128, 24, 7


class Engine(contextlib.AbstractContextManager["Engine"]):
    """It starts in the background, so several can start at once."""

    def __init__(self, setup: Setup, with_us: bool, log: TextIO | None = None) -> None:
        self._connection, theirs = Pipe()
        environment = {**os.environ, SETUP: json.dumps(setup), "ATTN_REPLACE": setup.engine if with_us else ""}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "engines.worker", str(theirs.fileno())],
            cwd=Path(__file__).parents[1],
            env=environment,
            pass_fds=[theirs.fileno()],
            stdout=log or sys.stderr,
            stderr=log,
            start_new_session=True,
        )
        theirs.close()

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def ask(self, method: str, *arguments: object) -> Any:
        self._connection.send((method, *arguments))
        if isinstance(answer := self._connection.recv(), Exception):
            raise answer
        return answer

    def seconds(self, prompts: list[Tokens], count: int) -> float:
        start = time.perf_counter()
        self.ask("generate", prompts, count)
        return time.perf_counter() - start

    def busy_seconds(self, prompts: list[Tokens], count: int) -> float:
        """In which the GPU works. The profiler slows every later launch."""
        return self.ask("profile", prompts, count)[1]

    def completions(self, *, one_by_one: bool = False) -> list[Completion]:
        prompts = draw_prompts(0, _CHECKED_LENGTHS)
        batches = [[each] for each in prompts] if one_by_one else [prompts]
        return [Completion(*each) for batch in batches for each in self.ask("generate", batch, _CHECKED_TOKENS, True)]

    def calls(self) -> dict[str, int]:
        """The kernels of each kind that ran in a mix of prefill and decode, those in CUDA graphs included."""
        kernels, _ = self.ask("profile", draw_prompts(1, _CHECKED_LENGTHS[:5]), 8)
        return {
            kind: sum(count for name, count in kernels.items() if re.search(pattern, name))
            for kind, pattern in KERNELS.items()
        }


def draw_prompts(seed: object, lengths: Sequence[int]) -> list[Tokens]:
    generator = random.Random(str(seed))
    return [generator.choices(range(10, models.VOCABULARY), k=length) for length in lengths]


def differences(first: list[Completion], second: list[Completion]) -> dict[str, float]:
    """Root mean squares over the log-probabilities: of the prompts, and of the decoded tokens until those part."""
    prompt, decoded = [], []
    for a, b in zip(first, second, strict=True):
        prompt += [x - y for x, y in zip(a.prompt_logprobs, b.prompt_logprobs, strict=True)]
        same = sum(itertools.accumulate(map(operator.eq, a.tokens, b.tokens), operator.mul))
        decoded += [x - y for x, y in zip(a.logprobs[1 : same + 1], b.logprobs[1 : same + 1], strict=True)]
    return {
        "prompt": math.sqrt(statistics.fmean(x * x for x in prompt)),
        "decoded": math.sqrt(statistics.fmean(x * x for x in decoded)) if decoded else math.inf,
        "decoded tokens": len(decoded),
    }


def _prefill_rate(clock: Clock, seed: object) -> float:
    return 2**15 / clock(draw_prompts(seed, [2**15]), 1)


def _prefill(engine: Engine, turn: int) -> float:
    return _prefill_rate(engine.seconds, ("prefill", turn))


def _decode_rate(clock: Clock, prompts: list[Tokens], steps: int) -> float:
    return len(prompts) * steps / (clock(prompts, 9 + steps) - clock(prompts, 9))


def _decode(prompts: list[Tokens], engine: Engine, turn: int) -> float:
    if turn == 0:  # from then on the prefix cache holds the prompts
        engine.seconds(prompts, 1)
    return _decode_rate(engine.seconds, prompts, _DECODED_TOKENS)


DECODES = {
    "decode of 1 at 32k": draw_prompts("one", [2**15]),
    "decode of 64 at 4k": draw_prompts("many", [4000] * 64),
}
WORKLOADS: dict[str, Callable[[Engine, int], float]] = {
    "prefill of 32k": _prefill,
    **{name: functools.partial(_decode, x) for name, x in DECODES.items()},
}


def busy_rate(engine: Engine, prompts: list[Tokens]) -> float:
    """The tokens a second of a decode that never waited for the host."""
    engine.seconds(prompts, 1)
    return _decode_rate(engine.busy_seconds, prompts, _PROFILED_TOKENS)


def busy_prefill(engine: Engine) -> float:
    """The same for a prefill."""
    return _prefill_rate(engine.busy_seconds, "busy")


def rates(engines: Sequence[Engine], turns: int = _TURNS) -> dict[str, list[float]]:
    """Each engine's median of tokens a second. They take turns, of which the first only warms up."""
    found = {}
    for name, rate in WORKLOADS.items():
        taken = [[rate(engine, turn) for engine in engines] for turn in range(1 + turns)]
        found[name] = [statistics.median(each) for each in zip(*taken[1:], strict=True)]
    return found


def peak_bytes(engine: Engine) -> int:
    """All that PyTorch has allocated at the peak of a prefill of 128k tokens, with the weights and the caches."""
    engine.ask("on_the_model", "take_peak")
    engine.seconds(draw_prompts("peak", [2**17]), 1)
    return engine.ask("on_the_model", "take_peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=("vllm", "sglang"))
    parser.add_argument("model", choices=("v4", "glm"))
    parser.add_argument("--heads", type=int, choices=(16, 32, 64), default=64)
    parser.add_argument("--layers", type=int, default=16, help="with few, the host sets the pace of a decode")
    parser.add_argument("--cache", choices=("fp8", "bf16"), default="fp8")
    parser.add_argument("--speculative", action="store_true")
    setup = Setup(**vars(parser.parse_args()))
    with Engine(setup, with_us=True) as ours, Engine(setup, with_us=False) as theirs:
        expected = theirs.completions()
        print("Log-probabilities differ by", differences(ours.completions(), expected))
        print(
            "Between batch sizes, the engine's own differ by",
            differences(theirs.completions(one_by_one=True), expected),
        )
        for name, (our_rate, their_rate) in rates([ours, theirs]).items():
            print(f"{name}: {our_rate:.0f} tokens a second against {their_rate:.0f}, so {our_rate / their_rate:.2f}")
        print(f"Peak memory: {peak_bytes(ours) / 2**30:.2f} GiB against {peak_bytes(theirs) / 2**30:.2f}")
        print(f"prefill of 32k, by the GPU's busy time: {busy_prefill(ours) / busy_prefill(theirs):.2f}")
        for name, prompts in DECODES.items():
            print(f"{name}, by the GPU's busy time: {busy_rate(ours, prompts) / busy_rate(theirs, prompts):.2f}")
        print("Kernels with us:", ours.calls(), "\nWithout us:", theirs.calls())
        ours.ask("on_the_model", "zero_attention")
        print("Without attention they differ by", differences(ours.completions(), expected))


if __name__ == "__main__":
    main()
