"""The `attn` command as a user runs it, beside stand-in plugins."""

import json
import os
import subprocess
import sys

import pytest
import torch

from attn_core.plugin import Race
from attn_core.plugin.bench import run_race

PLUGIN = """
import os, time, torch
from attn_core._ops.attention.reference import forward as right

def wrong(*arguments):
    out, lse = right(*arguments)
    return out * 1.1, lse
def crashes(*arguments): os.abort()
def hangs(*arguments): time.sleep(600)
def greet(name: str = "you"): print("hello", name)
def suite(device):
    contenders = {"ours": lambda: torch.ones(9), "peer": lambda: torch.ones(9), "liar": lambda: torch.zeros(9)}
    error = lambda name, out: float((out - 1).norm() / 3)
    return Suite(races=[lambda: Race(label="nine", contenders=contenders, error=error, flops=9)], notes=["a note"])

def backend(name, **fields):
    supports = Support(dtypes=[torch.float32], dims={"head_dim": [16]})
    return Implementation(name=name, op="attention", forward=f"stand_in:{name}", supports=supports, **fields)
command = lambda name, target: Command(name=name, target=f"stand_in:{target}", help="Help.", priority=999)
PLUGIN = Plugin(
    api_version=2,
    implementations=[backend("right", priority=5, evidence={"cpu": Evidence.COMPILED})]
    + [backend(name) for name in ("wrong", "crashes", "hangs")],
    demos=[command("greeting", "greet")], benchmarks=[command("ones", "suite")], commands=[command("greet", "greet")],
)
"""


@pytest.fixture
def attn(distribution, tmp_path):
    path = os.pathsep.join(filter(None, [str(distribution("stand_in", PLUGIN)), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "HOME": str(tmp_path)}

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "attn_core", *map(str, arguments)]
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert "Traceback" not in result.stdout + result.stderr
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout if status == 0 else result.stdout + result.stderr

    return run


def test_verify_makes_unproven_code_eligible(attn, tmp_path):
    (tmp_path / "attn-results").write_text("a file, where the report's folder would be")
    question = ("explain", "--dtype", "fp32", "--head-dim", 16, "--json")
    before = json.loads(attn(*question))
    assert before["selected"] != "right"
    assert "run `attn verify right`" in next(x for x in before["candidates"] if x["name"] == "right")["reasons"][0]
    assert "run `attn verify right`" in attn("doctor", status=1)
    printed = attn("verify", "right")
    assert "7 passed, 0 failed" in printed
    assert "No report" in printed
    assert json.loads(attn(*question))["selected"] == "right"
    assert "No problems found" in attn("doctor")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["wrong"], "out is off by"), (["crashes"], "ended with status -6"), (["hangs", "--timeout", 8], "after 8 s")],
)
def test_verify_names_what_fails_crashes_or_hangs(attn, tmp_path, arguments, message):
    assert message in attn("verify", *arguments, status=1)
    assert message in (tmp_path / "attn-results/report.md").read_text()


def test_doctor_gives_each_problem_a_remedy(attn, distribution, tmp_path):
    distribution("shattered", "import no_such_module")
    (tmp_path / "cache/verified/v1").mkdir(parents=True)
    (tmp_path / "cache/verified/v1/old.json").write_text("{")
    report = attn("doctor", status=1)
    assert "plugin shattered fails to import" in report
    assert "reinstall or remove shattered 1.0" in report
    assert "old.json is corrupt" in report
    assert "delete it" in report


def test_plugins_add_demos_and_subcommands(attn):
    assert attn("demo", "--name", "world") == "hello world\n"
    assert attn("demo", "greeting") == "hello you\n"
    assert attn("greet", "--name", "there") == "hello there\n"


def test_bench_writes_a_table_json_and_a_plot(attn, tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "results/verify.md").write_text("its verdict")
    printed = attn("bench", "ones", "--rounds", 2, "--out", "results")
    assert "liar on nine: wrong result" in printed
    (suite,) = json.loads((tmp_path / "results/bench.json").read_text())["suites"]
    ours, peer, liar = suite["rows"][0]["entries"]
    assert peer["speedup"] == peer["seconds"] / ours["seconds"]
    assert liar["seconds"] is None
    assert "| nine |" in (tmp_path / "results/bench.md").read_text()
    assert all(text in (tmp_path / "results/report.md").read_text() for text in ("its verdict", "torch", "| nine |"))
    assert (tmp_path / "results/bench.png").read_bytes().startswith(b"\x89PNG")


def test_contenders_are_all_checked_first_and_then_alternate():
    calls = []
    contenders = {name: lambda name=name: calls.append(name) for name in "ab"}
    race = Race(label="", contenders=contenders, error=lambda name, out: calls.append("?") or 0.0)
    run_race(race, torch.device("cpu"), rounds=2)
    assert "".join(calls) == "a?b?" + "ab" * 3


def test_verify_keeps_its_report_where_it_cannot_record(attn, tmp_path):
    (tmp_path / "cache").write_text("a file, where the cache's folder would be")
    assert "Not recorded" in attn("verify", "right", "--out=~/report")
    assert "7 passed, 0 failed" in (tmp_path / "report/report.md").read_text()


def test_the_help_lists_a_plugins_demo(attn):
    assert "greeting" in attn("demo", "-h")
