import importlib
import json
import re
import runpy
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import save_file

from attn_vsa._bench import block_sparse, peers
from attn_vsa._bench.workloads import Shape, Workload
from attn_vsa._demo import clip, picture

CPU = torch.device("cpu")


def error_in(report):
    return float(re.search(r"error +([\d.]+)%", report)[1])


def test_the_demo_reports_and_draws(attn, tmp_path):
    report = attn("demo")
    assert "backend  vsa.cpu" in report
    assert 0 < error_in(report) < 5
    assert (tmp_path / "attn-results/vsa.png").read_bytes().startswith(b"\x89PNG")


def test_the_denoising_demo(attn):
    pytest.importorskip("diffusers")
    assert error_in(attn("demo", "wan", "--sparsity", 0, "--steps", 1)) == 0
    assert error_in(attn("demo", "wan", "--steps", 2)) > 0


def test_the_drawn_tiles_follow_the_moving_disc():
    grid = (21, 30, 52)
    q, k, _ = clip.moving_clip(grid, 1, 64, CPU)
    chosen = picture.chosen_tiles(q, k, grid, (4, 4, 4), 40, clip.first_disc_token(grid))
    assert chosen.sum() == 40
    assert chosen[0, 5, 1]  # where the disc starts
    assert chosen[5, 2, 10]  # where it ends
    assert not chosen[0, 2, 10]


def tensors(shape=(1, 300, 2, 16), names="qkv", dtype=torch.float32):
    torch.manual_seed(0)
    return {name: torch.randn(shape).to(dtype) for name in names}


@pytest.mark.parametrize(
    ("content", "grid"),
    [
        (tensors(), "5,6,10"),
        (tensors((300, 2, 16), "QKV", torch.bfloat16), "(5, 6, 10)"),
        (tensors((2, 2, 300, 2), ("query", "key", "value"), torch.float16), "5x6x10"),
        (tensors() | tensors((1, 300, 1, 16), "kv"), "1,1,300"),
    ],
)
def test_the_users_own_tensors(attn, tmp_path, content, grid):
    save_file(content, tmp_path / "mine.safetensors")
    assert error_in(attn("demo", "--input", "mine.safetensors", "--grid", grid, "--sparsity", 0)) == 0
    assert error_in(attn("demo", "--input", "mine.safetensors", "--grid", grid)) > 10


def test_the_methods_are_compared_on_the_users_own_tensors(attn, tmp_path):
    qkv = clip.moving_clip((8, 12, 16), 1, 32, CPU)
    save_file(dict(zip("qkv", qkv, strict=True)), tmp_path / "mine")
    report = attn("demo", "--input", "mine", "--grid", "8,12,16")
    dropped, pooled = (
        [float(x) for x in re.findall(r"([\d.]+)%", re.search(f"{name}_attention.*", report)[0])]
        for name in ("video_sparse", "approximate")
    )
    assert pooled == sorted(pooled, reverse=True)
    assert all(ours < theirs for ours, theirs in zip(pooled, dropped, strict=True))
    assert (tmp_path / "attn-results/errors.png").read_bytes().startswith(b"\x89PNG")


def test_the_example_on_a_tiny_vjepa(tmp_path, capsys):
    transformers, av = pytest.importorskip("transformers"), pytest.importorskip("av")
    sizes = {"crop_size": 128, "hidden_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.VJEPA2Config(
        **sizes, pred_hidden_size=24, pred_num_attention_heads=1, pred_num_hidden_layers=1
    )
    transformers.VJEPA2Model(config).save_pretrained(tmp_path)
    with av.open(tmp_path / "clip.mp4", "w") as file:
        stream = file.add_stream("mpeg4", width=96, height=160)
        for image in torch.randint(256, (5, 160, 96, 3), dtype=torch.uint8):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image.numpy())))
        file.mux(stream.encode())
    example = partial(runpy.run_path(str(Path(__file__).parents[2] / "examples/vjepa2.py"))["main"], frames=8)
    example(tmp_path / "clip.mp4", density=1, checkpoint=str(tmp_path))
    assert error_in(capsys.readouterr().out) == 0
    example(tmp_path / "clip.mp4", density=0.25, checkpoint=str(tmp_path))
    assert re.search(r"\(4, 8, 8\), 2 layers.*density  2\d", capsys.readouterr().out, re.DOTALL)
    with pytest.raises(typer.BadParameter, match="is no video"):
        example(tmp_path / "config.json", checkpoint=str(tmp_path))


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, ["--grid", "5,6,10"], "input is mine, which is no file"),
        (b"not tensors", ["--grid", "5,6,10"], "input mine cannot be read"),
        (tensors(names="qk"), ["--grid", "5,6,10"], "input mine holds k, q; it needs one v or value"),
        (tensors(), [], "no grid is given"),
        (tensors(), ["--grid", "5,6"], "grid is '5,6'; it takes three positive numbers"),
        (tensors(), ["--grid", "5,6,11"], "q has shape (1, 300, 2, 16), and the grid (5, 6, 11) holds L = 330"),
        (tensors(dtype=torch.int32), ["--grid", "5,6,10"], "q has dtype int32"),
        (tensors() | {"k": torch.full((1, 300, 2, 16), torch.nan)}, ["--grid", "5,6,10"], "k holds NaN"),
        (tensors(), ["--grid", "5,6,10", "--sparsity", 1], "sparsity is 1.0"),
        (tensors(), ["--grid", "5,6,10", "--backend", "gpu"], "backend is 'gpu'"),
    ],
)
def test_bad_input_prints_one_message_and_writes_nothing(attn, tmp_path, content, arguments, message):
    if isinstance(content, bytes):
        (tmp_path / "mine").write_bytes(content)
    elif content:
        save_file(content, tmp_path / "mine")
    (line,) = attn("demo", "--input", "mine", *arguments, status=1).splitlines()
    assert message in line
    assert not (tmp_path / "attn-results").exists()


def test_the_bench_runs_on_a_cpu(attn, tmp_path):
    assert "vsa-ragged: It needs a GPU." in attn("bench", "vsa-forward", "vsa-ragged", "vsa-whole", "--rounds", 1)
    forward = json.loads((tmp_path / "attn-results/bench.json").read_text())["suites"][0]
    entries = [entry for row in forward["rows"] for entry in row["entries"]]
    assert [entry["name"] for entry in entries] == ["vsa.cpu", "sdpa"] * 2
    assert all(0 < entry["error"] < 1e-2 for entry in entries)


def test_fastvideos_two_blackwell_functions_are_timed_as_one_peer(monkeypatch):
    """Our compat module has their signatures."""

    def stand_in(module, name):
        return getattr(importlib.import_module(f"attn_vsa.compat.fastvideo_kernel.{module}"), name), "a note"

    monkeypatch.setattr(peers, "_from_fastvideo", stand_in)
    shape = Shape(heads=2, tokens=256, topk=2)
    forward, both = (peers.fastvideo_sm100a(Workload(shape, CPU), trains)[0] for trains in (False, True))
    for race in (block_sparse._race(shape, CPU, forward, None), block_sparse._backward_race(shape, CPU, both, False)):
        assert race.error("fastvideo-sm100a", race.contenders["fastvideo-sm100a"]()) < 1e-2
    monkeypatch.setattr(peers, "_from_fastvideo", lambda *_: (lambda *_, **__: 1 / 0, "a note"))
    rivals, note = peers.fastvideo_sm100a(Workload(shape, CPU), False)
    assert (rivals, note) == ({}, "FastVideo's sm100a forward does not run here (division by zero).")


def test_workloads_are_what_their_labels_say():
    workload = Workload(Shape(heads=2, grid=(5, 14, 18), topk=8, lists="half shared"), CPU)
    lists = [set(each) for each in workload.indices[0, 0].tolist()]
    assert {len(each) for each in lists} == {8}
    assert {len(one & other) for one, other in pairwise(lists)} == {4}
    sizes = workload.block_lengths.tolist()
    cells = [sizes[i] * sizes[j] for head in workload.indices[0].tolist() for i, row in enumerate(head) for j in row]
    assert workload.flops == 4 * 128 * sum(cells) < 4 * 128 * 64**2 * len(cells)
    assert workload.error(workload.run(None).flip(2)) > 1
