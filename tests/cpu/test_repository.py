"""The docs, the workflow and the submodules agree with the code."""

import re
import shutil
from pathlib import Path

import pytest
from manual_inputs import PAGES
from packaging.specifiers import SpecifierSet

import manylinux
import support_table

ROOT = Path(__file__).resolve().parents[2]


def test_the_support_table_is_current():
    page = support_table.PAGE.read_text()
    assert "`vsa.sm90`" in page
    assert support_table.with_current_table(page) == page, "run tools/support_table.py"


def test_the_manual_shows_the_whole_example_plugin_in_under_40_lines():
    files = [
        (ROOT / "docs/example-plugin" / name).read_text()
        for name in ("pyproject.toml", "attn_example.py", "test_example.py")
    ]
    manual = (ROOT / "docs/guide/plugins.md").read_text()
    assert all(text in manual for text in files)
    assert sum(text.count("\n") for text in files) < 40


def test_links_lead_somewhere():
    pages = [ROOT / page for page in PAGES]
    links = [(page, target) for page in pages for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, target) for page, target in links if not (page.parent / target).exists()] == []


def test_core_names_no_plugin():
    sources = list((ROOT / "packages/attn-core/src").rglob("*.py"))
    assert [path.name for path in sources if re.search("vsa|sparse.mla.v4", path.read_text(), re.IGNORECASE)] == []


def test_the_workflow_has_a_job_per_package():
    (listed,) = re.findall(r"package: \[(.*)\]", (ROOT / ".github/workflows/test.yml").read_text())
    assert listed.split(", ") == sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))


def test_the_release_workflow_lists_the_architectures_of_the_manual():
    workflow = (ROOT / ".github/workflows/release.yml").read_text()
    (listed,) = re.findall(r'TORCH_CUDA_ARCH_LIST: "(.*)"', workflow)
    assert f'TORCH_CUDA_ARCH_LIST="{listed}"' in (ROOT / "docs/internals/releases.md").read_text()
    assert f"--machine {' '.join(manylinux.MACHINES)}" in workflow


def test_each_package_has_its_changelog_section_and_accepts_this_core():
    projects = {path.parent.name: path.read_text() for path in ROOT.glob("packages/*/pyproject.toml")}
    versions = {folder: re.search(r'(?m)^version = "(.*)"', text)[1] for folder, text in projects.items()}
    for folder, text in projects.items():
        name = re.search(r'(?m)^name = "(.*)"', text)[1]
        assert f"\n## {name} {versions[folder]}\n" in (ROOT / "CHANGELOG.md").read_text()
        if name != "attn-core":
            accepted = SpecifierSet(re.search(r'"attn-core([^"]+)"', text)[1])
            assert (versions["attn-core"] in accepted, "99" in accepted) == (True, False)


def test_the_workflows_pass_actionlint(run):
    actionlint = shutil.which("actionlint") or shutil.which("actionlint", path=ROOT / ".venv/conda/bin")
    if not actionlint:
        pytest.skip("actionlint is not installed; `make test` fetches it if micromamba is")
    assert run(actionlint, *ROOT.glob(".github/workflows/*.yml"), cwd=ROOT) == ""


def test_submodules_are_pinned_and_not_fetched_by_default(run):
    assert run("git", "ls-files", "--stage", "third_party", cwd=ROOT).split()[1::4] == [
        "59b61c606fe7aa4d33e60d3e6352cbfde98361c3",
        "a6b593d2826719dcf4892609af7b84ee23aaf32a",
    ]
    assert run("git", "config", "-f", ".gitmodules", "--get-regexp", "update", cwd=ROOT).split()[1::2] == ["none"] * 2
