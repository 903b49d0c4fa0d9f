"""Every example in the README files and the manual runs."""

import shlex
import subprocess
import sys

import pytest
from compiled import with_helpers
from manual_inputs import PAGES, ROOT, blocks

WITH_PYTHON = [page for page in PAGES if blocks(page, "python")]
ONLY_ON_A_GPU = ("docs/guide/layer.md", "docs/guide/stages.md")
NEEDS = {"docs/integrations/diffusers.md": "diffusers", "docs/integrations/transformers.md": "transformers"}
COMMANDS = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines() if line]
# Those that take long, or another machine, and what runs them instead.
RUN_ELSEWHERE = {
    "make ": "the test run itself",
    "pip install": "test_packaging.py",
    "TORCH_CUDA_ARCH_LIST=": "test_packaging.py",
    "python tools/emulate.py": "test_emulator.py and emulation/build.py",
    **dict.fromkeys(("ATTN_REPLACE=vllm", "ATTN_REPLACE=sglang"), "packages/sparse-mla-v4/tests/gpu/test_engines.py"),
    "torchrun": "packages/vsa/tests/cpu/test_distributed.py",
    **dict.fromkeys(
        ("attn verify vsa.sm100", "attn verify mla.sm100", "attn bench vsa-blackwell", "attn bench mla-"),
        "their cases and a small race, in each package's gpu/test_emulated.py",
    ),
}


def run_examples(pages, folder, **settings):
    environment = with_helpers(**settings)
    environment["PYTHONPATH"] += f":{ROOT / 'packages/sparse-mla-v4/tests'}:{ROOT / 'packages/vsa/tests'}"
    command = [sys.executable, ROOT / "tests/helpers/manual_inputs.py", *pages]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert [page for page in pages if f"{page} is right: True" not in result.stdout] == []
    # A README's example ends by explaining its call.
    for page, printed in zip(pages, result.stdout.split(" is right: True"), strict=False):
        assert not page.endswith("README.md") or "reference" in printed, page


@pytest.mark.parametrize("library", ["torch", "diffusers", "transformers"])
def test_python_examples(library, tmp_path):
    pytest.importorskip(library)
    pages = [page for page in WITH_PYTHON if page not in ONLY_ON_A_GPU and NEEDS.get(page, "torch") == library]
    run_examples(pages, tmp_path, CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
def test_python_examples_on_a_gpu(tmp_path):
    run_examples([page for page in WITH_PYTHON if page not in NEEDS], tmp_path)


@pytest.mark.parametrize("line", [line for line in COMMANDS if line.startswith("attn explain")])
def test_commands(line, attn):
    assert ("sm103" if "--matrix" in line else "selected") in attn(*shlex.split(line, comments=True)[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("line", [line for line in COMMANDS if line.startswith("attn tune")])
def test_commands_on_a_gpu(line, tmp_path):
    command = [sys.executable, "-m", "attn_core", *shlex.split(line, comments=True)[1:]]
    subprocess.run(command, env=with_helpers(ATTN_CACHE_DIR=str(tmp_path)), check=True)
    assert (tmp_path / "tuning.json").exists()


def test_no_command_is_left_out():
    assert [line for line in COMMANDS if not line.startswith(("attn explain", "attn tune", *RUN_ELSEWHERE))] == []
