"""The real libraries, as far as they are installed."""

import random
from functools import partial

import pytest
import torch
from torch.backends import cuda

from attn_backend_select._plugin import IMPLEMENTATIONS
from attn_core import Sequences, attention, explain, masks
from attn_core._conformance import Case, Declined, cases_of, run_case
from attn_core._dispatch.discovery import registry
from attn_core._dispatch.resolution import assess
from attn_core._ops.attention import cases
from attn_core._ops.attention.case_forms import STORAGES, STRUCTURES

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:attention runs on")]
GPU, CALLS = torch.device("cuda", 0), range(600)


def run(case):
    try:
        run_case(case, GPU)
    except Declined as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize(
    "case",
    [case for each in IMPLEMENTATIONS for case in cases_of(each)],
    ids=lambda case: f"{case.implementation.name}-{case}",
)
def test_conformance(case):
    run(case)


def varied(seed):
    """A case for any backend."""
    draw = random.Random(seed)
    width = draw.choice([8, 20, 32, 40, 64, 64, 64, 72, 96, 128, 128, 128, 160, 192, 224, 252, 256, 256, 264, 512])
    heads, kv_heads = draw.choice([(4, 4), (4, 4), (4, 2), (6, 2), (8, 1)])
    keys = draw.choice([7, 63, 126, 256, 280, 1050])
    options = {"heads": heads, "kv_heads": kv_heads, "keys": keys, "batch": draw.choice([1, 2, 5])}
    options |= {"queries": draw.choice([keys, keys, 1, 5, 128, 300]), "causal": draw.random() < 0.5}
    rarer = [
        (0.2, "window", draw.choice([(20, 5), (63, None), (None, 70), (3, 400)])),
        (0.2, "dropout", draw.choice([0.1, 0.25])),
        (0.1, "value_dim", draw.choice([32, 128, 256])),
        (0.1, "scale", 0.05),
        (0.03, "softcap", 3.0),
        (0.015, "sink", True),
        (0.015, "alibi_slopes", True),
        (0.3, "layout", draw.choice(["heads_first", "packed", "misaligned"])),
    ]
    options |= {name: value for share, name, value in rarer if draw.random() < share}
    if (kind := draw.random()) < 0.2:
        options["storage"] = draw.choice(["packed", "packed", *(STORAGES if keys % 7 == 0 else ())])
    elif kind < 0.25:
        options["mask_shape"] = draw.choice([(options["batch"], 1, 1, keys), (heads, 1, keys)])
    elif kind < 0.27 and options["queries"] > 5 and keys > 7:
        options["structure"] = draw.choice(STRUCTURES)
    dtype = draw.choice([torch.bfloat16] * 4 + [torch.float16] * 3 + [torch.float32])
    scenario = partial(cases._problem, **options)
    return partial(Case, name=f"varied{seed}", scenario=scenario, dtype=dtype, dims={"head_dim": width})


def explanations(seed):
    case = varied(seed)(registry().named("reference")[0])
    problem = case.scenario(case.inputs(GPU))
    for needs_grad in (False, True):
        qkv = [x.detach().requires_grad_(needs_grad) for x in problem.qkv]
        yield qkv, explain(problem.function, *qkv, **problem.options)


@pytest.mark.parametrize("seed", CALLS)
def test_what_is_selected_is_right(seed, record_property):
    """So are the FlashAttention kernels that compile nothing, wherever they are valid."""
    names = {}
    for _, explanation in explanations(seed):
        valid = [each.name for each in explanation.candidates if each.supported]
        names |= dict.fromkeys(
            [
                explanation.selected,
                *(x for x in valid if x.startswith(("sdpa-flash", "flash-attn-3"))),
            ]
        )
        record_property("selected", explanation.selected)
    failures = []
    for name in names:
        try:
            run_case(varied(seed)(registry().named(name)[0]), GPU)
        except AssertionError as error:
            failures.append(f"{name}: {error}")
    assert not failures, (failures, str(explanation.call), varied(seed).keywords["scenario"].keywords)


@pytest.mark.parametrize("first", CALLS[::50])
def test_the_declarations_of_sdpa_agree_with_pytorch(first, record_property):
    """PyTorch is asked about what the kernel would be given. It has no way to express a change to the scores."""
    askers = {"flash": cuda.can_use_flash_attention, "cudnn": cuda.can_use_cudnn_attention}
    askers["efficient"] = cuda.can_use_efficient_attention
    for qkv, explanation in (each for seed in range(first, first + 50) for each in explanations(seed)):
        call, used = explanation.call, set(explanation.call.features)
        if used & {"softcap", "sink", "alibi"}:
            continue
        for name, can_use in askers.items():
            q, k, v = (x.contiguous().transpose(1, 2) for x in qkv)
            if name == "efficient":
                k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
            is_causal = "causal" in used and q.shape[2] == k.shape[2]
            is_masked = bool(used & {"dense_mask", "structured_mask"}) or call.details.layout in ("padded", "paged")
            if name != "flash":
                is_masked |= bool(used & {"window", "sequences"}) or ("causal" in used and not is_causal)
            mask = q.new_zeros(1, 1, q.shape[2], k.shape[2]) if is_masked else None
            params = cuda.SDPAParams(q, k, v, mask, call.details.dropout, is_causal and not is_masked, "gqa" in used)
            declared = assess(registry().named(f"sdpa-{name}")[0], call, registry().versions, pinned=False)
            assert declared.supported == can_use(params), (str(call), call.details, declared)
            record_property("agreed", declared.supported)


@pytest.mark.parametrize("backend", [None, "sdpa-flash", "sdpa-efficient", "flash-attn-3"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_one_key_and_tokens_after_the_last_sequence(backend, is_packed):
    q, k, v = (torch.randn(2, n, 4, 64, device=GPU, dtype=torch.float16) for n in (9, 1, 1))
    wanted, sequences = v.expand(-1, 9, -1, -1), None
    if is_packed:
        q_offsets, k_offsets = torch.tensor([[0, 9], [0, 1]], dtype=torch.int32, device=GPU)
        sequences = Sequences(q_offsets=q_offsets, k_offsets=k_offsets, longest=9)
        q, k, v, wanted = (x.flatten(0, 1) for x in (q, k, v, torch.stack([wanted[0], 0 * wanted[1]])))
    if not explain(attention, q, k, v, sequences=sequences, backend=backend).selected:
        pytest.skip("not installed")
    torch.testing.assert_close(attention(q, k, v, sequences=sequences, backend=backend), wanted)
    if explain(attention, q, k.requires_grad_(), v.requires_grad_(), sequences=sequences, backend=backend).selected:
        (dv,) = torch.autograd.grad(attention(q, k, v, sequences=sequences, backend=backend).sum(), v)
        assert dv.flatten(1).mean(1).tolist() == [9, 0 if is_packed else 9]


@pytest.mark.parametrize("backend", [None, "sdpa-flash", "sdpa-cudnn", "sdpa-efficient", "flex", "flash-attn-3"])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["causal", "window", "packed"])
def test_compiling_and_capturing(backend, training, kind):
    torch._dynamo.reset()
    shape = (600, 4, 64) if kind == "packed" else (2, 300, 4, 64)
    qkv = [torch.randn(shape, device=GPU, dtype=torch.float16, requires_grad=training) for _ in range(3)]
    offsets = torch.tensor([0, 100, 600], dtype=torch.int32, device=GPU)
    options = {"causal": True, "window": (40, 0) if kind == "window" else None}
    options["sequences"] = Sequences(q_offsets=offsets, k_offsets=offsets) if kind == "packed" else None
    if not explain(attention, *qkv, **options, backend=backend).selected:
        pytest.skip("not installed")
    if (backend, kind) == ("flex", "packed"):
        pytest.skip("refused under torch.compile")

    def results(function, name=backend):
        leaves = [x.detach().requires_grad_(training) for x in qkv]
        out = function(*leaves, **options, backend=name)
        return [out.detach(), *(torch.autograd.grad(out, leaves, qkv[0].detach()) if training else ())]

    close = partial(torch.testing.assert_close, expected=results(attention, "reference"), atol=1e-2, rtol=1e-2)
    close(results(torch.compile(attention, fullgraph=True, dynamic=training and backend != "flex")))
    close(results(attention))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = results(attention)
    graph.replay()
    close(captured)


OUTSIDE = [None, *(each.name for each in IMPLEMENTATIONS if each.op == "attention" and each.name != "sdpa-math")]


def with_gradients(qkv, grad, backend, **options):
    """Without them, where the backend has no backward."""
    leaves = [x.detach().requires_grad_() for x in qkv]
    if backend == "cudnn-flex" and "sequences" not in options:
        everything = torch.tensor([0, qkv[0].shape[1]], device=GPU)
        options["mask"] = masks.Prepared(masks.documents(everything, causal=False))
    if explain(attention, *leaves, **options, backend=backend).selected:
        out = attention(*leaves, **options, backend=backend)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]
    if not explain(attention, *qkv, **options, backend=backend).selected:
        pytest.skip("not installed, or not for this call")
    return [attention(*qkv, **options, backend=backend)]


def assert_near(got, qkv, grad, limit=2e-2, **options):
    for name, x, exact in zip(
        "oqkv", got, with_gradients([x.float() for x in qkv], grad.float(), "reference", **options), strict=False
    ):
        assert (x - exact).norm() <= limit * exact.norm(), name


@pytest.mark.parametrize("backend", OUTSIDE)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("tokens", [704, 640, 700, 64])
def test_scores_so_low_that_a_missing_key_would_overflow(backend, causal, tokens):
    torch.manual_seed(0)
    *qkv, grad = torch.randn(4, 1, tokens, 4, 64, device=GPU, dtype=torch.float16)
    qkv[0][..., 0], qkv[1][..., 0] = 31, -31
    assert_near(with_gradients(qkv, grad, backend, causal=causal), qkv, grad, causal=causal)


@pytest.mark.parametrize("backend", OUTSIDE)
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("view", ["offset", "flat", "broadcast", "transposed"])
def test_a_gradient_with_any_strides(backend, compiles, view):
    torch.manual_seed(0)
    qkv, wide = (
        torch.randn(shape, device=GPU, dtype=torch.bfloat16) for shape in ((3, 2, 256, 4, 128), (2, 256, 4, 131))
    )
    grad = {
        "offset": wide[..., 3:],
        "flat": wide.flatten()[1 : 1 + qkv[0].numel()].view_as(qkv[0]),
        "broadcast": wide[:1, :1, :, :128].expand_as(qkv[0]),
        "transposed": qkv[0].mT.contiguous().mT,
    }[view]
    got = with_gradients(qkv, grad, backend)
    if compiles and backend in ("flash-attn-4", "cudnn-flex"):
        pytest.skip("refused under torch.compile")
    if compiles and len(got) > 1:
        torch._dynamo.reset()
        leaves = [x.detach().requires_grad_() for x in qkv]
        out = torch.compile(attention, backend="aot_eager")(*leaves, backend=backend)
        got = [out, *torch.autograd.grad(out, leaves, grad)]
    assert_near(got, qkv, grad)


@pytest.mark.parametrize("backend", OUTSIDE)
def test_a_sequence_beyond_longest_is_right_or_nan(backend):
    x, offsets = torch.randn(650, 2, 64, device=GPU).half(), torch.tensor([0, 50, 650], dtype=torch.int32, device=GPU)
    exact = attention(x, x, x, sequences=Sequences(q_offsets=offsets, k_offsets=offsets), backend="reference")
    out, *_ = with_gradients(
        [x] * 3, x, backend, sequences=Sequences(q_offsets=offsets, k_offsets=offsets, longest=100)
    )
    rows = slice(50 if out[50:].isnan().all() else 650)
    torch.testing.assert_close(out[rows], exact[rows], atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("backend", OUTSIDE)
def test_more_than_2_to_the_31_elements(backend):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 70 * 2**30:
        pytest.skip("needs 70 GiB of free memory")
    x = torch.randn(520, 1024, 32, 128, device=GPU, dtype=torch.bfloat16)
    some = [0, 259, 260, 511, 512, 519]
    got = [each[some] for each in with_gradients([x] * 3, x, backend, causal=True)]
    assert_near(got, [x[some]] * 3, x[some], causal=True, limit=5e-2)


@pytest.mark.parametrize("backend", [None, "flash-attn-2", "flash-attn-3", "flash-attn-4", "sdpa-flash", "sdpa-cudnn"])
@pytest.mark.parametrize("width", [40, 80, 112, 136, 200])
def test_gradients_at_head_dims_between_the_tiles(backend, width):
    torch.manual_seed(0)
    q, grad, k, v = (torch.randn(2, 300, heads, width, device=GPU).half() for heads in (4, 4, 2, 2))
    assert_near(with_gradients([q, k, v], grad, backend, causal=True), [q, k, v], grad, causal=True)


def test_a_graph_through_flex_can_be_retained():
    q, k, v = torch.randn(3, 1, 128, 2, 64, device=GPU, dtype=torch.float16, requires_grad=True)
    attention(q, k, v, softcap=5.0, backend="flex").sum().backward()  # the backward is compiled for this one
    out = attention(q, k, v, softcap=5.0, backend="flex")
    first, second = (torch.autograd.grad(out, q, torch.ones_like(out), retain_graph=True)[0] for _ in range(2))
    torch.testing.assert_close(first, second)
