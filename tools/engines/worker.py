"""One engine in a process of its own, which does what `compare` asks for over a socket."""

import collections
import functools
import gzip
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engines import models

Tokens = list[int]
Kernels = tuple[dict[str, int], float]
"""How often each kernel ran, and the seconds in which any did."""
SETUP, _MAILBOX = "ATTN_ENGINE_SETUP", "ATTN_ENGINE_MAILBOX"
_STEP_TOKENS, _CACHE_TOKENS, _GRAPHS = 8192, 5 * 2**16, [1, 8, 64]


class Setup(NamedTuple):
    engine: str
    model: str
    heads: int = 64
    layers: int = 16
    cache: str = "fp8"
    speculative: bool = False


class Completion(NamedTuple):
    tokens: Tokens
    logprobs: list[float]
    prompt_logprobs: list[float]


def _kernels(trace: Path) -> Kernels:
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    kernels = [(each["ts"], each["dur"], each["name"]) for each in events if each.get("cat") == "kernel"]
    busy, reached = 0.0, 0.0
    for start, duration, _ in sorted(kernels):  # they can overlap
        busy, reached = busy + max(0, start + duration - max(start, reached)), max(reached, start + duration)
    return dict(collections.Counter(name for *_, name in kernels)), busy / 1e6


def _take_peak(_: torch.nn.Module) -> int:
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


_ON_THE_MODEL: dict[str, Callable[[torch.nn.Module], object]] = {
    "take_peak": _take_peak,
    "zero_attention": models.zero_attention,
}


class Vllm:
    def __init__(self, setup: Setup, folder: Path) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ["VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER"] = "0"  # which takes minutes to compile
        from vllm import LLM
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        DummyModelLoader.load_weights = lambda _, model, *__: models.draw_weights(model)
        tokens = 1 + setup.speculative
        self._folder, self._llm = (
            folder,
            LLM(
                models.write_config(folder, models.config(setup.model, setup.heads, setup.layers)),
                load_format="dummy",
                skip_tokenizer_init=True,
                kv_cache_dtype="fp8_ds_mla" if setup.cache == "fp8" else "auto",
                max_model_len=models.CONTEXT,
                max_num_batched_tokens=_STEP_TOKENS,
                max_num_seqs=_GRAPHS[-1],
                gpu_memory_utilization=0.02,
                kv_cache_memory_bytes=_CACHE_TOKENS * setup.layers * (800 if setup.cache == "fp8" else 1300),
                speculative_config={"method": "mtp", "num_speculative_tokens": 1} if setup.speculative else None,
                compilation_config={"cudagraph_capture_sizes": [tokens * size for size in _GRAPHS]},
                kernel_config={
                    "enable_jit_warmup": False,
                    "enable_flashinfer_autotune": False,
                    "moe_backend": "triton",
                },
            ),
        )

    def generate(self, prompts: list[Tokens], count: int, scored: bool = False) -> list[Completion]:
        from vllm import SamplingParams

        top = 0 if scored else None
        params = SamplingParams(
            max_tokens=count, temperature=0, ignore_eos=True, detokenize=False, logprobs=top, prompt_logprobs=top
        )
        results = self._llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)

        def of(tokens: Tokens, steps: Any) -> list[float]:
            return [step[token].logprob for token, step in zip(tokens, steps or (), strict=False) if step]

        return [
            Completion(list(out.token_ids), of(out.token_ids, out.logprobs), of(prompt, result.prompt_logprobs))
            for prompt, result in zip(prompts, results, strict=True)
            for out in result.outputs
        ]

    def profile(self, prompts: list[Tokens], count: int) -> Kernels:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self.generate(prompts, count)
        profiler.export_chrome_trace(str(self._folder / "trace.json.gz"))
        return _kernels(self._folder / "trace.json.gz")

    def on_the_model(self, name: str) -> object:
        return self._llm.apply_model(_ON_THE_MODEL[name])[0]


def _pad_heads_as_a_rank_does() -> None:
    """SGLang's kernels for V4 need 64 heads, but it pads fewer only under tensor parallelism."""
    from sglang.srt.models.deepseek_v4 import MqaAttentionBase

    def as_a_rank(layer: Any, method: Callable[..., Any], *arguments: Any) -> Any:
        layer.attn_tp_size = 2
        result = method(layer, *arguments)
        layer.attn_tp_size = 1
        return result

    for name in ("_kernel_num_heads", "_local_attn_sink"):
        setattr(MqaAttentionBase, name, functools.partialmethod(as_a_rank, getattr(MqaAttentionBase, name)))


class Sglang:
    def __init__(self, setup: Setup, folder: Path) -> None:
        os.environ["SGLANG_DSV4_FP4_EXPERTS"] = "0"
        from sglang import Engine

        os.environ[_MAILBOX] = str(folder / "mailbox")
        drafts = {"algorithm": "EAGLE", "num_steps": 1, "eagle_topk": 1, "num_draft_tokens": 2}
        self._folder, self._engine = (
            folder,
            Engine(
                model_path=models.write_config(folder, models.config(setup.model, setup.heads, setup.layers)),
                load_format="dummy",
                skip_tokenizer_init=True,
                kv_cache_dtype="fp8_e4m3" if setup.cache == "fp8" else "bfloat16",
                context_length=models.CONTEXT,
                chunked_prefill_size=_STEP_TOKENS,
                max_running_requests=_GRAPHS[-1],
                max_total_tokens=_CACHE_TOKENS,
                mem_fraction_static=0.88,
                swa_full_tokens_ratio=0.3,
                cuda_graph_bs_decode=_GRAPHS,
                disable_prefill_cuda_graph=True,
                sampling_backend="pytorch",
                moe_runner_backend="triton",
                log_level="info",
                sleep_on_idle=True,
                **{f"speculative_{name}": value for name, value in drafts.items() if setup.speculative},
            ),
        )

    @staticmethod
    def prepare_scheduler() -> None:
        """The engine spawns the process that holds the model."""
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.model_loader import loader

        loader.initialize_dummy_weights = models.draw_weights
        flush = Scheduler.flush_cache

        def answer_and_flush(scheduler: Any, *arguments: Any, **options: Any) -> Any:
            mailbox = Path(os.environ[_MAILBOX])
            mailbox.write_text(json.dumps(_ON_THE_MODEL[mailbox.read_text()](scheduler.tp_worker.model_runner.model)))
            return flush(scheduler, *arguments, **options)

        Scheduler.flush_cache = answer_and_flush
        if not os.environ["ATTN_REPLACE"]:
            _pad_heads_as_a_rank_does()

    def generate(self, prompts: list[Tokens], count: int, scored: bool = False) -> list[Completion]:
        results = self._engine.generate(
            input_ids=prompts,
            sampling_params={"max_new_tokens": count, "temperature": 0, "ignore_eos": True},
            return_logprob=scored,
            logprob_start_len=0 if scored else -1,
        )

        def of(result: Any, kind: str) -> list[float]:
            return [step[0] for step in result["meta_info"].get(f"{kind}_token_logprobs", ()) if step[0] is not None]

        return [Completion(each["output_ids"], of(each, "output"), of(each, "input")) for each in results]

    def profile(self, prompts: list[Tokens], count: int) -> Kernels:
        folder = tempfile.mkdtemp(dir=self._folder)
        self._engine.start_profile(output_dir=folder, activities=["GPU"], with_stack=False, record_shapes=False)
        self.generate(prompts, count)
        self._engine.stop_profile()
        return _kernels(next(Path(folder).glob("*.gz")))

    def on_the_model(self, name: str) -> object:
        (self._folder / "mailbox").write_text(name)
        self._engine.flush_cache()
        return json.loads((self._folder / "mailbox").read_text())


def _answer(connection: Connection, work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        result = work(*arguments)
    except Exception:
        connection.send(RuntimeError(traceback.format_exc()))
        raise
    return result


def _serve(setup: Setup, connection: Connection) -> None:
    with tempfile.TemporaryDirectory() as folder:
        engine = _answer(connection, Vllm if setup.engine == "vllm" else Sglang, setup, Path(folder))
        while True:
            method, *arguments = connection.recv()
            result = _answer(connection, getattr(engine, method), *arguments)
            connection.send([tuple(each) for each in result] if method == "generate" else result)


if __name__ == "__main__":
    _serve(Setup(*json.loads(os.environ[SETUP])), Connection(int(sys.argv[1])))
elif __name__ == "__mp_main__" and Setup(*json.loads(os.environ[SETUP])).engine == "sglang":
    Sglang.prepare_scheduler()
