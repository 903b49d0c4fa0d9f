"""The FP8 products and their fusions at size."""

from dataclasses import replace

import pytest
import torch
from emulated import is_emulated

from attn_core import KVPool, Signals, sparse_mla
from attn_sparse_mla_v4 import Quantized, V4Config, fp8_linear, quantize
from attn_sparse_mla_v4._backends import schedule
from attn_sparse_mla_v4._backends.cuda import gemm
from attn_sparse_mla_v4._bench.gemms import Stems, WqbReady
from attn_sparse_mla_v4._bench.layer_workload import LayerWorkload
from attn_sparse_mla_v4._ops.gemm.stages import MOST_FOR_ROOT
from attn_sparse_mla_v4._ops.quantized import by_block, widened

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("stages")]
GPU = torch.device("cuda", 0)


def normal(*shape):
    return torch.randn(shape, device=GPU, dtype=torch.bfloat16)


def bits(results):
    flat = [x for each in results for x in ((each.values, each.scales) if isinstance(each, Quantized) else (each,))]
    return [x.contiguous().view(torch.uint8).clone() for x in flat]


def are_equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("form", [by_block, quantize])
def test_every_tile_gives_the_same_bits_every_time(form, monkeypatch):
    torch.manual_seed(0)
    x, weight = quantize(normal(3001, 1536)), form(normal(4224, 1536))
    first, exact = fp8_linear(x, weight), widened(x.values, x.scales) @ widened(weight.values, weight.scales).T
    assert ((first - exact).norm(dim=1) < 2**-8 * exact.norm(dim=1)).all()
    for tile in gemm._TILES:
        monkeypatch.setattr(gemm, "best_tile", lambda *_, tile=tile: tile)
        for sms in [None, 37] * (1 if is_emulated() else 10):
            assert torch.equal(fp8_linear(x, weight, out=torch.full_like(first, torch.nan), max_sms=sms), first)


def kernels_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


@pytest.mark.parametrize(
    ("config", "tokens"), [(V4Config.pro(), 64), (V4Config.pro(), 128), (V4Config.flash(), 300), (V4Config.flash(), 3)]
)
def test_a_fusion_gives_the_bits_of_its_stages_and_a_short_root_is_one_launch(config, tokens):
    stems = Stems(LayerWorkload(config, [(0, tokens)], GPU))
    memory = stems.compressor.state, stems.compressor.cache

    def with_memory(function, *arguments):
        for each in memory:
            each.zero_()
        return bits((*function(*arguments), *memory))

    rows = stems.root()[3]
    torch.testing.assert_close(rows, stems.unfused_root()[3], rtol=1e-4, atol=1e-3)
    frontend, root = bits(stems.unfused_frontend()), with_memory(stems.unfused_root, rows)
    for _ in range(1 if is_emulated() else 10):
        assert are_equal(bits(stems.frontend()), frontend)
        assert are_equal(with_memory(stems.root), root)
    assert (len(kernels_of(stems.root)) == 1) == (tokens <= MOST_FOR_ROOT)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = stems.frontend()
    graph.replay()
    assert are_equal(bits(captured), frontend)


def test_a_root_that_cannot_be_resident_at_once_takes_its_stages(monkeypatch):
    stems = Stems(LayerWorkload(V4Config.flash(), [(0, 8)], GPU))
    monkeypatch.setattr(schedule, "multiprocessors", lambda _: 1000)
    assert are_equal(bits(stems.root()), bits(stems.unfused_root()))


@pytest.mark.parametrize("form", ["by_block", "by_row", "mxfp4"])
def test_attention_takes_queries_as_the_product_makes_them(form):
    workload = WqbReady(form, 300 if is_emulated() else 1500, GPU)
    expected = workload.in_turn()
    for _ in range(1 if is_emulated() else 5):
        workload.q.fill_(torch.nan)
        assert torch.equal(workload.overlapped(), expected)
        workload.signals.check()


def test_attention_ends_its_first_queries_before_the_product_ends():
    if is_emulated():
        pytest.skip("depends on the speeds of both kernels")
    x, weight = quantize(normal(8192, 1536)), by_block(normal(8192, 1536))
    q, kv = normal(8192, 16, 512), KVPool(normal(64, 512), torch.zeros(8192, 1, dtype=torch.int32, device=GPU))
    flags, done, status = (torch.zeros(size, dtype=torch.int32, device=GPU) for size in (64, 2 * 8192, 1))
    signals, stream = Signals(q_ready=flags, o_ready=done, status=status, rows_per_flag=128), torch.cuda.Stream()
    for _ in range(2):  # the first round loads the kernels
        signals.reset()
        stream.wait_stream(torch.cuda.current_stream())
        fp8_linear(x, weight, out=q.flatten(1), signals=signals, max_sms=2)
        done_by_then = done.clone()
        with torch.cuda.stream(stream):
            sparse_mla(q, kv, signals=replace(signals, timeout=2.0), max_sms=64)
        torch.cuda.synchronize()
    signals.check()
    assert done_by_then[: 2 * 4096].all()
