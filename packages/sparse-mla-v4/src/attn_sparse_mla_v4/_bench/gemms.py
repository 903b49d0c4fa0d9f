"""Suites for the FP8 GEMMs and their fusions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attn_sparse_mla_v4 as v4
from attn_core import QueryRope, Signals, explain, sparse_mla, use_backend
from attn_core.plugin import Race, Suite, bench
from attn_sparse_mla_v4._backends import schedule
from attn_sparse_mla_v4._bench import assembled, layer_workload, peers, workloads
from attn_sparse_mla_v4._codecs import to_mxfp4
from attn_sparse_mla_v4._layer.config import CSA
from attn_sparse_mla_v4._ops.gemm.stages import linear_in_fp32
from attn_sparse_mla_v4._ops.quantized import by_block

# The rows and columns of each weight.
_PROJECTIONS = {
    "wq_a and wkv": (2048, 7168),
    "indexer's wq_b": (8192, 1536),
    "wq_b": (65536, 1536),
    "wo_b": (7168, 16384),
}
_TOKENS, _ROWS_PER_FLAG = 8192, 128
Pair = tuple[Callable[[], Tensor], Callable[[], Tensor]]


def _linear_race(name: str, tokens: int, device: torch.device, library: Any) -> Race:
    normal = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0), dtype=torch.bfloat16)
    columns, channels = _PROJECTIONS[name]
    x, weight = normal(tokens, channels), by_block(normal(columns, channels))
    out, theirs = x.new_empty(tokens, columns), assembled.operand(x)
    ours = partial(v4.fp8_linear, v4.quantize(x), weight, out=out)
    exact = v4.fp8_linear(v4.quantize(x[-8:]), weight, backend="reference")

    def peer() -> Tensor:
        library.fp8_gemm_nt(theirs, (weight.values, weight.scales), out)
        return out

    def error(_: str, result: Tensor) -> float:
        found = bench.relative_error(result[-8:], exact)
        result.zero_()
        return found

    return Race(
        label=f"{name}, {tokens} tokens",
        contenders={str(explain(ours).selected): ours, **({"deepgemm": peer} if library else {})},
        error=error,
        flops=2 * tokens * columns * channels,
    )


linear = partial(
    peers.beside_deep_gemm, _linear_race, [(name, rows) for rows in (_TOKENS, 64) for name in _PROJECTIONS]
)


class Stems:
    """The frontend and ROOT, each fused and as its stages."""

    def __init__(self, workload: layer_workload.LayerWorkload) -> None:
        layer, memory, self._plan = workload.layer, workload.state._memory, workload.state._current().plan
        self._x, self._weights = workload.x, layer._weights()
        self._stacked, self._wq_b = layer._quantized("wq_a_and_wkv"), layer._quantized("wq_b")
        self._index_weight = layer.get_buffer("dense")[4 * workload.config.head_dim :]
        self._rotation: dict[str, Any] = {
            "positions": self._plan.positions,
            "cos_sin": next(iter(memory.cos_sin.values())),
        }
        self._shared = {"q_gain": self._weights.q_gain, "kv_gain": self._weights.kv_gain, **self._rotation}
        (ape, gain), (tail, entries) = self._weights.compressors[1], memory.layers[0].compressed[1]
        self.compressor = v4.Compressor(
            ape=ape, gain=gain, state=tail.cache[:, :, 0], block_table=memory.ring_table, cache=entries.cache
        )
        self._tokens = torch.arange(len(self._x), device=self._x.device)

    def _stem(self, unquantized: Tensor | None) -> tuple[v4.Quantized, Tensor]:
        q_gain, kv_gain = self._weights.q_gain, self._weights.kv_gain
        latent, raw = v4.fp8_linear(v4.quantize(self._x), self._stacked).tensor_split([len(q_gain)], dim=1)
        keys = raw.new_empty(raw.shape)
        v4.insert_rows(keys[None, :, None], self._tokens, raw, gain=kv_gain, **self._rotation)
        return v4.quantize(latent, gain=q_gain, unquantized=unquantized), keys

    def frontend(self) -> tuple[v4.Quantized, Tensor, Tensor]:
        return v4.frontend(self._x, self._stacked, self._wq_b, **self._shared)

    def unfused_frontend(self) -> tuple[v4.Quantized, Tensor, Tensor]:
        latent, keys = self._stem(None)
        return latent, keys, v4.fp8_linear(latent, self._wq_b)

    def root(self) -> tuple[v4.Quantized, Tensor, Tensor, Tensor]:
        state_slots, entry_slots, _ = self._plan.compressions[CSA]
        out: Any = None, None, None, self._x.new_empty(len(self._x), len(self._index_weight), dtype=torch.float32)
        return v4.root_fusion(
            self._x,
            self._stacked,
            self._index_weight,
            self.compressor,
            **self._shared,
            sequences=self._plan.sequences,
            entry_slots=entry_slots,
            state_slots=state_slots,
            out=out,
        )

    def unfused_root(self, rows: Tensor | None = None) -> tuple[v4.Quantized, Tensor, Tensor, Tensor]:
        unquantized = self._x.new_empty(len(self._x), len(self._weights.q_gain))
        latent, keys = self._stem(unquantized)
        rows = linear_in_fp32(self._x, self._index_weight) if rows is None else rows
        values, gates = rows[:, : self.compressor.state.shape[2]].chunk(2, dim=1)
        state_slots, entry_slots, _ = self._plan.compressions[CSA]
        v4.compress(self.compressor, values, gates, **self._rotation, sequences=self._plan.sequences, slots=entry_slots)
        v4.save_state(self.compressor, values, gates, positions=self._plan.positions, slots=state_slots)
        return latent, keys, unquantized, rows


class WqbReady:
    """wq_b and then attention; or both at once, after all SMs have made three quarters of the queries."""

    def __init__(self, form: str, tokens: int, device: torch.device) -> None:
        self._attention = workloads.Workload(
            workloads.Shape(heads=128, topk=1152, keys=16384, tokens=tokens, fused=True), device
        )
        normal = partial(
            torch.randn, device=device, generator=torch.Generator(device).manual_seed(0), dtype=torch.bfloat16
        )
        weight, self._latent = normal(_PROJECTIONS["wq_b"]), v4.quantize(normal(tokens, _PROJECTIONS["wq_b"][1]))
        if form == "mxfp4":
            codes, exponents = to_mxfp4(weight)
            self._weight = v4.Quantized(codes, exponents.view(torch.int32))
        else:
            self._weight = v4.quantize(weight) if form == "by_row" else by_block(weight)
        self._sms = schedule.multiprocessors(device)
        self._head = tokens * 3 // 4 // _ROWS_PER_FLAG * _ROWS_PER_FLAG
        # With this share of the SMs, the GEMM ends just before attention does.
        self._steady = round(self._sms * (0.1 if form == "by_block" else 0.12))
        self._flags, status = torch.zeros(
            -(-tokens // _ROWS_PER_FLAG) + 1, dtype=torch.int32, device=device
        ).tensor_split([-1])
        self.signals = Signals(
            q_ready=self._flags, status=status, rows_per_flag=_ROWS_PER_FLAG, ready_rows=self._head, timeout=2.0
        )
        self._stream = torch.cuda.Stream(device)
        self.q = self._attention.q

    def _project(self, rows: slice, **options: Any) -> None:
        latent = v4.Quantized(self._latent.values[rows], self._latent.scales[rows])
        v4.fp8_linear(latent, self._weight, out=self.q[rows].flatten(1), **options)

    def _attend(self, **options: Any) -> Tensor:
        workload = self._attention
        rope = QueryRope(workload.positions, workload.cos_sin)
        return sparse_mla(self.q, *workload.pools, sink=workload.sink, q_rope=rope, **options)

    def in_turn(self) -> Tensor:
        self._project(slice(None))
        return self._attend()

    def overlapped(self) -> Tensor:
        self.signals.reset()
        self._project(slice(self._head))
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            later = replace(self.signals, q_ready=self._flags[self._head // _ROWS_PER_FLAG :])
            self._project(slice(self._head, None), signals=later, max_sms=self._steady)
        out = self._attend(signals=self.signals, max_sms=self._sms - self._steady)
        torch.cuda.current_stream().wait_stream(self._stream)
        return out


def _stems(name: str, tokens: int, device: torch.device) -> Pair:
    stems = Stems(layer_workload.LayerWorkload(v4.V4Config.pro(), [(3, tokens)], device))
    if name == "frontend":
        return lambda: stems.frontend()[2], lambda: stems.unfused_frontend()[2]
    return lambda: stems.root()[2], lambda: stems.unfused_root()[2]


def _wq_b_ready(form: str, tokens: int, device: torch.device) -> Pair:
    workload = WqbReady(form, tokens, device)
    return workload.overlapped, workload.in_turn


def _fusion_race(label: str, prepare: Callable[[int, torch.device], Pair], tokens: int, device: torch.device) -> Race:
    fused, unfused = prepare(tokens, device)
    with use_backend("reference"):
        exact = unfused()[::61].clone()
    unfused()  # loading a kernel can wait for the device, and so must not happen while attention waits for it
    contenders, is_long = {"fused": fused, "unfused": unfused}, tokens == _TOKENS
    return Race(
        label=f"{label}, {tokens} tokens",
        contenders={name: layer_workload.captured(run) if is_long else run for name, run in contenders.items()},
        replays=not is_long,
        error=lambda _, result: bench.relative_error(result[::61], exact),
    )


def fusions(device: torch.device) -> Suite:
    shapes = [
        *(("frontend", partial(_stems, "frontend"), tokens) for tokens in (16, _TOKENS)),
        *(("ROOT", partial(_stems, "ROOT"), tokens) for tokens in (1, 16, 64, 128, _TOKENS)),
        *(
            (f"WqB-ready, weight {form}", partial(_wq_b_ready, form), _TOKENS)
            for form in ("mxfp4", "by_row", "by_block")
        ),
    ]
    return Suite.of(_fusion_race, shapes, device)
