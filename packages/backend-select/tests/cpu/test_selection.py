"""What is chosen for described and pretended machines, and why."""

import json
import os
from dataclasses import replace
from unittest import mock

import fake_libraries
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_backend_select._plugin import IMPLEMENTATIONS
from attn_backend_select._ranking import rank
from attn_backend_select._tuning import tuning_file
from attn_core import BackendWarning, attention, explain
from attn_core._cli import doctor
from attn_core._dispatch import devices, libraries
from attn_core._dispatch.declarations import Call, Evidence
from attn_core._dispatch.details import Details
from attn_core._dispatch.devices import describe
from attn_core._dispatch.discovery import registry
from attn_core._dispatch.gpus import ARCHITECTURES
from attn_core._dispatch.resolution import explain_call

FA2, FA3, FA4 = "flash-attn==2.8.3", "flash-attn-3==3.0.0", "flash-attn-4==4.0.0b43"
EVERYTHING = (FA2, FA3, FA4, "flashinfer-python==0.6.18", "flash_mla==1.0.0+9241ae3", "fastvideo-kernel==0.3.2")
GPUS = [f"{major}.{minor}" for major, minor in ARCHITECTURES]


@pytest.fixture
def ask(attn):
    def run(gpu, options, *assumed):
        flags = [word for each in assumed for word in ("--assume", each)]
        answer = json.loads(attn("explain", "--json", *(["--gpu", gpu] if gpu else []), *options.split(), *flags))
        assert all(each["supported"] != bool(each["reasons"]) for each in answer["candidates"])
        return answer["selected"], {each["name"]: "; ".join(each["reasons"]) for each in answer["candidates"]}

    return run


# These rows continue those of test_transformer_engine.py, and repeat the ones that `attention` can express.
@pytest.mark.parametrize(
    ("gpus", "options", "wanted"),
    [
        ("10.3 10.0 12.0 8.6 8.9 12.1 8.7 11.0", "--head-dim 256", "flash-attn-2"),
        ("10.3", "--head-dim 224", "flash-attn-2"),
        ("10.3", "--head-dim 192 --value-dim 256", "flash-attn-2"),
        ("10.3", "--head-dim 192", "flash-attn-2"),
        ("10.3", "--head-dim 264", "sdpa-efficient"),
        ("8.0 9.0 10.0 8.7 11.0", "--head-dim 256 --dropout 0.1", "flash-attn-2"),
        ("12.0 8.6 8.9 12.1", "--head-dim 256 --dropout 0.1", "sdpa-efficient"),
        ("12.0", "--head-dim 256 --dropout 0.1 --layout thd", "sdpa-efficient"),
        ("12.0", "--head-dim 192 --dropout 0.1", "flash-attn-2"),
        ("10.3 10.0", "--dropout 0.125 --layout thd", "flash-attn-2"),
        ("sm103 SM_103a B300 gb300", "--head-dim 256 --dropout 0.1 --layout thd", "flash-attn-2"),
    ],
)
def test_training(ask, gpus, options, wanted):
    assert {ask(gpu, f"--training {options}", FA2)[0] for gpu in gpus.split()} == {wanted}


@pytest.mark.parametrize("gpu", ["8.9", "12.0", "12.1"])
def test_dropout_has_one_backend_with_and_without_gradients(ask, gpu):
    call = "--head-dim 256 --dropout 0.1"
    assert ask(gpu, call, FA2)[0] == ask(gpu, f"{call} --training", FA2)[0] == "sdpa-efficient"
    assert ask(gpu, "--head-dim 256", FA2)[0] != "sdpa-efficient"


@pytest.mark.parametrize(
    ("gpu", "call", "refused", "taken"),
    [
        ("9.0", "--training", "4.0.0b4", "4.0.0b5"),
        ("10.0", "--head-dim 256", "4.0.0b10", "4.0.0b11"),
        ("12.0", "--training --feature window", "4.0.0b20", "4.0.0b21"),
    ],
)
def test_the_releases_of_flash_attention_4(ask, gpu, call, refused, taken):
    assert "out of range" in ask(gpu, call, f"flash-attn-4=={refused}")[1]["flash-attn-4"]
    assert not ask(gpu, call, f"flash-attn-4=={taken}")[1]["flash-attn-4"]


@pytest.mark.parametrize("gpu", GPUS)
def test_row_20_no_flash_attention_has_softcap_with_dropout(ask, gpu):
    selected, reasons = ask(gpu, "--training --dropout 0.1 --feature softcap", *EVERYTHING)
    assert all("dropout" in reasons[f"flash-attn-{number}"] for number in (2, 3, 4))
    assert selected == "reference"


@pytest.mark.parametrize("gpu", ["12.0", "12.1"])
@pytest.mark.parametrize("width", [64, 128])
def test_row_21_slices_go_to_our_forward(ask, gpu, width):
    selected, reasons = ask(gpu, f"--head-dim {width} --feature structured_mask", *EVERYTHING)
    assert selected == ("sm120.mma" if "sm120.mma" in reasons else "flex")


def test_what_failed_on_an_h100_is_avoided(ask):
    assert "takes 16 to 128" in ask("9.0", "--head-dim 160 --feature dense_mask", "none")[1]["flex"]
    # Reentrant checkpointing runs a call with and without gradients, and both must drop the same weights.
    few_keys = "--head-dim 512 --keys 7 --dropout 0.25"
    assert ask("9.0", few_keys, "none")[0] == ask("9.0", f"{few_keys} --training", "none")[0] == "sdpa-math"


@pytest.mark.parametrize(
    ("options", "is_ours"),
    [("--layout thd --queries 1024", True), ("--layout thd --queries 4096", False), ("--queries 1024", False)],
)
def test_short_packed_sequences_go_to_our_forward_on_hopper(ask, options, is_ours):
    selected, reasons = ask("9.0", f"--batch 8 --heads 32 --causal {options}", FA3, FA4)
    assert selected == ("sm120.mma" if is_ours and "sm120.mma" in reasons else "flash-attn-3")


def test_row_22_flash_attention_2_comes_before_4(ask):
    valid = [name for name, reasons in ask("12.1", "--causal", FA2, FA4)[1].items() if not reasons]
    assert [name for name in valid if name != "sm120.mma"][0] == "flash-attn-2"  # noqa: RUF015
    assert "flash-attn-4" in valid


@pytest.mark.parametrize("gpu", ["12.0", "12.1"])
def test_rows_23_and_24_what_sm120_cannot_run(ask, gpu):
    assert "shared memory" in ask(gpu, "--head-dim 256", FA4)[1]["flash-attn-4"]
    assert "paged" in ask(gpu, "--layout paged", FA4)[1]["flash-attn-4"]
    assert "has no kernels" in ask(gpu, "", FA3)[1]["flash-attn-3"]
    assert "has no kernels" in ask(gpu, "--op sparse_mla", *EVERYTHING)[1]["flashmla"]


@pytest.mark.parametrize(
    ("gpu", "op", "peer"),
    [
        ("10.0", "sparse_mla", "flashmla"),
        ("10.3", "block_sparse_attention", "cudnn-block-sparse"),
        ("9.0", "sparse_mla_backward", "cudnn-sparse-mla"),
    ],
)
def test_a_kernel_that_was_never_timed_goes_between_a_peer_and_triton(monkeypatch, gpu, op, peer):
    (theirs,) = (each for each in IMPLEMENTATIONS if each.name == peer)
    ours = [
        replace(theirs, name=name, library=None, priority=priority, evidence={"any": evidence})
        for name, priority, evidence in (
            ("triton", 10, Evidence.SAME_SOURCE),
            ("untimed", 100, Evidence.EMULATED),
            ("timed", 100, Evidence.HARDWARE),
        )
    ]
    call = Call(op, describe(gpu), torch.bfloat16, ())
    assert rank(call, [*ours, theirs], {}) == ["timed", peer, "untimed", "triton"]
    monkeypatch.setattr(tuning_file, "measured", lambda *_: ({"untimed": 1.0, peer: 2.0}, {}))
    assert rank(call, [*ours, theirs], {})[:2] == ["untimed", peer]


def test_a_backward_that_would_launch_nothing_goes_elsewhere(install, pretend):
    install("flash-attn", "2.8.3")
    q, k, v = torch.randn(3, 1, 8, 2, 256, dtype=torch.bfloat16, requires_grad=True)
    pretend("RTX 5090")
    assert "needs 144 KiB of shared memory and sm120 has 99" in str(explain(attention, q, k, v, dropout=0.1))
    attention(q, k, v, dropout=0.1).sum().backward()
    assert not fake_libraries.calls
    pretend("RTX 5090", shared_memory=144 * 1024)
    attention(q, k, v, dropout=0.1).sum().backward()
    assert fake_libraries.calls == ["flash-attn-2"]


def test_flash_attention_4_alone_leaves_2_absent(install, ask):
    install("flash-attn-4", "4.0.0b43")
    import flash_attn

    assert flash_attn.__path__
    reasons = ask("H100", "")[1]
    assert (reasons["flash-attn-2"], reasons["flash-attn-4"]) == ("flash-attn is absent (not installed)", "")


@pytest.mark.parametrize(
    ("version", "source", "reason"),
    [
        ("2.0.9", "", "flash-attn version 2.0.9 is out of range; takes >=2.1.1,<3"),
        ("no.version", "", "is out of range"),
        ("2.8.3", "import flash_attn_2_cuda", "flash-attn fails to import (ModuleNotFoundError"),
    ],
)
def test_an_unusable_library_is_named_and_passed_over(install, pretend, ask, version, source, reason):
    install("flash-attn", version, {"flash_attn/__init__.py": source})
    assert reason in ask("H100", "")[1]["flash-attn-2"]
    assert not ask("H100", "", FA2)[1]["flash-attn-2"]
    pretend("H100")
    with pytest.warns(BackendWarning, match="runs on sdpa-math"):
        attention(*torch.zeros(3, 1, 4, 2, 64, dtype=torch.float16))
    assert reason in doctor._backends([devices.query(None)])[0]


@pytest.mark.parametrize(
    ("gpu", "options", "old", "new"),
    [
        ("A100", "--feature window", "2.2.5", "2.3.0"),
        ("A100", "--feature softcap", "2.5.9.post1", "2.6.0"),
        ("rtx4090", "--head-dim 256 --training", "2.5.4", "2.5.5"),
        ("B200", "", "2.7.2", "2.7.3"),
    ],
)
def test_a_feature_needs_its_release(ask, gpu, options, old, new):
    assert "out of range" in ask(gpu, options, f"flash-attn=={old}")[1]["flash-attn-2"]
    assert not ask(gpu, options, f"flash-attn=={new}")[1]["flash-attn-2"]


def test_assuming_hides_what_is_installed(install, ask):
    install("flash-attn", "2.8.3")
    assert ask("A100", "--training")[0] == "flash-attn-2"
    assert ask("A100", "--training", "none")[0] == ask("A100", "--training", FA3)[0] == "sdpa-flash"


def test_a_gpu_newer_than_the_table(install, pretend, ask):
    assert ask("sm150", "--training", "none")[0] == "flex"
    install("flash-attn", "2.8.3")
    x = torch.zeros(1, 4, 2, 256, dtype=torch.float16, requires_grad=True)
    for kib, wanted in ((300, "flash-attn-2"), (64, "sdpa-math")):
        pretend("sm150", shared_memory=kib * 1024)
        assert explain(attention, x, x, x, dropout=0.1).selected == wanted


def test_the_matrix(attn):
    question = "explain", "--matrix", "--head-dim", 256, "--training", "--dropout", 0.1, "--assume", FA2
    answers = json.loads(attn(*question, "--json"))
    others = {gpu for gpu, answer in answers.items() if answer["selected"] != "flash-attn-2"}
    assert (len(answers), others) == (10, {"sm86", "sm89", "sm120", "sm121"})
    assert ["sm103", "B300", "227", "KiB", "flash-attn-2"] in [
        line.split()[:5] for line in attn(*question).splitlines()
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gpu rtx5099", "The nearest: RTX 5090"),
        ("--gpu B301", "B300"),
        ("--assume flash-attn==two", "assume is 'flash-attn==two'; it takes NAME==VERSION"),
        ("--assume flash-attn>=2", "assume is 'flash-attn>=2'"),
        ("--assume flashattention==2", "the names that it takes are cudnn, fastvideo-kernel, flash-attn,"),
        ("--assume flash-attn==2,Flash_Attn==2.8", "one version of each"),
        ("--dropout 1", "dropout is 1.0"),
        ("--dropout nan", "dropout is nan"),
        ("--layout tdh", "layout is 'tdh'"),
        ("--kv-heads 3", "kv-heads is 3"),
        ("--feature rope", "feature is 'rope'"),
        ("--feature dropout", "--dropout"),
        ("--matrix --gpu H100", "gpu is 'H100'"),
    ],
)
def test_bad_input(attn, options, message):
    assert message in attn("explain", *options.split(), status=1)


@st.composite
def calls(draw):
    width, value_width = (draw(st.sampled_from([8, 20, 64, 128, 192, 224, 256, 264])) for _ in range(2))
    used = draw(st.sets(st.sampled_from(registry().op("attention").features), max_size=3))
    details = Details(
        *(draw(st.sampled_from([0, 1, 16, 4096])) for _ in range(5)),
        is_square=draw(st.booleans()),
        value_dim=value_width if "value_dim" in used else width,
        dropout=draw(st.sampled_from([0.1, 0.25])) * ("dropout" in used),
        layout=draw(st.sampled_from(["packed", "padded", "paged"])) if "sequences" in used else "dense",
        deterministic=draw(st.booleans()),
    )
    device = describe(draw(st.sampled_from([*GPUS, "7.5", "15.0"])))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
    return Call("attention", device, dtype, (("head_dim", width),), tuple(sorted(used)), draw(st.booleans()), details)


def valid(call, assumed):
    explanation = explain_call(call, None, assumed=libraries.versions_of(registry().libraries, assumed))
    names = [each.name for each in explanation.candidates if each.supported]
    assert explanation.selected == names[0]
    return names


quick, installations = settings(derandomize=True, deadline=None), st.sets(st.sampled_from(EVERYTHING))


@quick
@given(calls(), installations, st.sampled_from(EVERYTHING))
def test_one_more_library_takes_nothing_away(call, assumed, another):
    before = valid(call, assumed)
    assert [name for name in valid(call, {*assumed, another}) if name in before] == before


@quick
@given(calls(), installations, st.integers(0, 300), st.integers(0, 300))
def test_more_shared_memory_takes_nothing_away(call, assumed, some, more):
    smaller, larger = (
        set(valid(replace(call, device=replace(call.device, shared_memory=kib * 1024)), assumed))
        for kib in (some, some + more)
    )
    assert smaller <= larger


@quick
@given(calls(), st.permutations(EVERYTHING), st.randoms(use_true_random=False))
def test_the_order_of_discovery_does_not_matter(call, assumed, random):
    found = registry().implementations
    with mock.patch.object(registry(), "implementations", random.sample(found, len(found))):
        shuffled = valid(call, assumed)
    assert shuffled == valid(call, EVERYTHING)


def test_compiling_backends_are_forbidden_on_request(ask):
    with mock.patch.dict(os.environ, ATTN_AOT_ONLY="1"):
        assert ask("H100", "--training", FA4)[0] == "sdpa-flash"


def test_other_lengths_need_no_other_graph():
    graphs = []
    compiled = torch.compile(
        attention, backend=lambda graph, _: graphs.append(graph) or graph.forward, dynamic=True, fullgraph=True
    )
    for batch, queries, keys in ((2, 5, 9), (7, 70, 300), (3, 40, 40)):
        q, k = torch.randn(batch, queries, 4, 16), torch.randn(batch, keys, 4, 16)
        torch.testing.assert_close(compiled(q, k, k, causal=True), attention(q, k, k, causal=True))
    assert len(graphs) == 1
