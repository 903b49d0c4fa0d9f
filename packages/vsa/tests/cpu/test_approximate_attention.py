"""`approximate_attention` on the reference, and on each GPU backend where there is one."""

import pytest
import torch

from attn_core.plugin.conformance import Inputs
from attn_vsa import approximate_attention
from attn_vsa._ops.approximate import budget, pipeline, tokens
from attn_vsa._ops.approximate.cases import clustered, dense_attention, relative_errors

GRID = (6, 17, 15)
LENGTH = 6 * 17 * 15
ON_A_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("vsa.sm90", "vsa.triton")]


@pytest.fixture(params=["reference", *ON_A_GPU])
def backend(request):
    if request.param == "vsa.sm90":
        request.getfixturevalue("hopper")
    return request.param


def inputs_for(backend, dtype=torch.bfloat16, head_dim=64):
    device = torch.device("cpu" if backend == "reference" else "cuda")
    return Inputs(device, dtype, {"head_dim": head_dim}, torch.Generator().manual_seed(0))


def run(qkv, backend, **options):
    """Each head's true error, and the state."""
    out, state = approximate_attention(*qkv, return_state=True, backend=backend, **options)
    assert out.isfinite().all()
    return relative_errors(out, dense_attention(*qkv)), state


def local_head(inputs):
    """q, k and v of a head that looks at its neighbours in GRID, and whose keys differ most in what it ignores."""
    places = torch.cartesian_prod(*map(torch.arange, GRID)).float()
    angles = places @ torch.randn(3, 16, generator=inputs.generator) * 0.25
    waves = torch.cat([angles.cos(), angles.sin()], 1).to(inputs.device, inputs.dtype)[None, :, None] * 2.5
    q, k, v = inputs.qkv(1, LENGTH, LENGTH, 1, 1)
    return torch.cat([waves, 0 * q[..., 32:]], 3), torch.cat([waves, 8 * k[..., 32:]], 3), v + 0.3


def three_kinds_of_head(inputs):
    heads = clustered(inputs, 1, LENGTH, 1, 1), local_head(inputs), inputs.qkv(1, LENGTH, LENGTH, 1, 1)
    return [torch.cat(parts, 2) for parts in zip(*heads, strict=True)]


def test_each_head_gets_its_own_grouping_and_density(backend):
    errors, state = run(three_kinds_of_head(inputs_for(backend)), backend, grid=GRID)
    assert errors.max() < 0.055
    assert ((state.error - errors).abs() < 0.01).all()
    in_space = tokens.spatial_order(GRID, LENGTH, errors.device)
    assert [torch.equal(order, in_space) for order in state.order[0, :2]] == [False, True]
    similar, local, noise = state.density[0].tolist()
    assert similar < 0.3
    assert local < 0.6
    assert noise > 0.9


def test_a_few_rows_that_look_only_at_themselves_are_not_missed(backend):
    inputs = inputs_for(backend)
    q, k, v = clustered(inputs, 1, 4000, 1, 1)
    q[:, 11::400] = k[:, 11::400] = 1.5 * inputs.normal(1, 10, 1, 64)
    assert run([q, k, v], backend)[0].max() < 0.055


def test_the_error_falls_as_the_density_rises(backend):
    qkv, last = three_kinds_of_head(inputs_for(backend)), torch.inf
    for density in (0.01, 0.2, 0.6, 0.97):
        errors, state = run(qkv, backend, grid=GRID, density=density)
        assert state.density.mean().item() == pytest.approx(density, abs=0.005)
        assert last > (last := errors.square().sum())


def test_density_1_is_dense_attention_in_fp32():
    qkv = inputs_for("reference", torch.float32, 24).qkv(2, 301, 301, 4, 2)
    assert relative_errors(approximate_attention(*qkv, density=1, prefix=5), dense_attention(*qkv)).max() < 1e-5


def test_pooled_blocks_are_exact_for_the_mean_query(backend):
    q, k, v = inputs_for(backend, torch.float16).qkv(1, 1000, 1000, 2, 2)
    errors, _ = run([q[:, :1].expand_as(q), k, v], backend, density=0.001)
    assert errors.max() < (1e-3 if backend == "reference" else 2e-2)


def huge_channel(q, k, v):
    k[..., 5] *= 300


def huge_offset(q, k, v):
    k[..., 5] += 1000


def huge_key(q, k, v):
    k[:, 77] *= 100


def blocks_of_zeros(q, k, v):
    q[:, 100:400] = k[:, 128:400] = v[:, 200:700] = 0


def only_zeros(*qkv):
    for x in qkv:
        x.zero_()


def largest_values(q, k, v):
    v.copy_(v.sign() * 65504)


def largest_keys(q, k, v):
    q /= 16384
    k.copy_((k.float() * 30000).clamp(-65504, 65504))


def equal_keys(q, k, v):
    k.copy_(k[:, :1].clone())


def low_scores(q, k, v):
    q[..., 0], k[..., 0] = 60, -60


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    "spoil",
    [
        huge_channel,
        huge_offset,
        huge_key,
        blocks_of_zeros,
        only_zeros,
        largest_values,
        largest_keys,
        equal_keys,
        low_scores,
    ],
)
def test_hostile_values_stay_finite_and_within_the_budget(backend, spoil, head_dim):
    qkv = clustered(inputs_for(backend, torch.float16, head_dim), 1, 1111, 2, 2)
    spoil(*qkv)
    assert run(qkv, backend)[0].max() < 0.065
    assert run(qkv, backend, density=0.3)[1].density.mean().item() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("options", [{}, {"density": 0.3}])
def test_nan_stays_in_its_head_and_shows(backend, options):
    q, k, v = clustered(inputs_for(backend), 1, 700, 3, 3)
    q[0, 9, 0, 3] = k[0, 500, 1, 3] = torch.nan
    is_nan = approximate_attention(q, k, v, backend=backend, **options)[0].isnan().any(2)
    assert is_nan[9, 0]
    assert is_nan[:, 1].all()
    assert not is_nan[:, 2].any()


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 129, 200])
def test_any_length(backend, length):
    assert run(inputs_for(backend).qkv(2, length, length, 4, 2), backend)[0].max() < 0.065


def test_nothing_but_text_and_nothing_at_all(backend):
    qkv = inputs_for(backend).qkv(1, 90, 90, 2, 2)
    assert run(qkv, backend, prefix=80, suffix=10)[0].max() < 6e-3
    assert approximate_attention(*(x[:0] for x in qkv), backend=backend).shape == (0, 90, 2, 64)


def test_the_bits_depend_on_nothing_but_the_sample(backend, monkeypatch):
    qkv = clustered(inputs_for(backend), 2, 900, 4, 2)
    before = torch.get_rng_state(), *torch.cuda.get_rng_state_all()
    out = approximate_attention(*qkv, suffix=10, backend=backend)
    assert all(map(torch.equal, before, (torch.get_rng_state(), *torch.cuda.get_rng_state_all())))
    fused = torch.cat(qkv, 2)[1:].split([4, 2, 2], 2)
    assert torch.equal(approximate_attention(*fused, suffix=10, backend=backend), out[1:])
    monkeypatch.setattr(pipeline, "_BLOCKS_OF_A_PART", 1)
    in_parts, state = approximate_attention(*qkv, suffix=10, backend=backend, return_state=True)
    assert relative_errors(in_parts, out.double()).max() < 0.01
    assert torch.equal(approximate_attention(*qkv, suffix=10, backend=backend, state=state), in_parts)


def test_a_carried_state_keeps_the_grouping_and_the_error_is_still_checked(backend):
    inputs = inputs_for(backend)
    qkv = clustered(inputs, 1, 1500, 2, 2)
    out, first = approximate_attention(*qkv, density=0.3, return_state=True, backend=backend)
    assert torch.equal(approximate_attention(*qkv, density=0.3, state=first, backend=backend), out)
    errors, second = run(clustered(inputs, 1, 1500, 2, 2), backend, state=first)
    assert torch.equal(second.order, first.order)
    assert errors.max() < 0.06
    assert second.density.min() > 0.6


def test_compiled_without_a_graph_break(backend):
    qkv, lengths = clustered(inputs := inputs_for(backend), 1, 640, 2, 2), torch.tensor([7], device=inputs.device)

    def twice(q, k, v):
        options = {"grid": (3, 10, 21), "suffix": 10, "suffix_lengths": lengths, "backend": backend}
        out, state = approximate_attention(q, k, v, return_state=True, **options)
        return approximate_attention(q, k, out, state=state, density=0.5, **options)

    assert torch.equal(torch.compile(twice, fullgraph=True, backend="aot_eager")(*qkv), twice(*qkv))


@pytest.mark.parametrize("grid", [(1, 9, 20), (2, 3, 5), (4, 8, 8), (7, 10, 3)])
def test_the_spatial_order_has_every_token(grid):
    count = torch.Size(grid).numel()
    assert tokens.spatial_order(grid, count, torch.device("cpu")).sort().values.tolist() == list(range(count))


def test_density_goes_to_the_heads_that_gain_from_it():
    levels = budget.levels(torch.device("cpu"))
    curves = torch.stack([0.001 / levels, 0.008 / levels, 0 * levels])
    # Sums of a^2 / d^2 are least where d is in proportion to a^(2/3).
    assert budget.shared_out(curves, 0.2).tolist() == pytest.approx([0.1155, 0.462, 0.0225], rel=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"density": 0.2, "max_error": 0.1}, "max_error is 0.1 and density is 0.2; give at most one"),
        ({"density": 0}, r"density is 0; it takes a number in \(0, 1\]"),
        ({"density": 20}, "density is 20"),
        ({"density": "0.2"}, "density is '0.2'"),
        ({"max_error": 5}, "max_error is 5; .* such as 0.05"),
        ({"max_error": float("nan")}, "max_error is nan"),
        ({"grid": (2, 7, 10)}, "holds 140 tokens; its product must be q's length, 130"),
        ({"grid": (1, 13, 10), "suffix": 3}, "less the 3 outside the video"),
        ({"prefix": -1}, "prefix is -1"),
        ({"suffix": torch.tensor([3])}, "suffix_lengths takes each sample's"),
        ({"prefix": 100, "suffix": 31}, "together they take at most L, 130"),
        ({"suffix": 5, "suffix_lengths": torch.tensor([6])}, r"suffix_lengths\[0\] is 6; it takes 0 to 5"),
        ({"prefix_lengths": torch.tensor([0, 0])}, "a length for each sample"),
        ({"state": ()}, "state has type tuple"),
        ({"return_state": 1}, "return_state is 1"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        approximate_attention(*torch.zeros(3, 1, 130, 2, 8), **options)


def test_gradients_and_a_state_of_other_shapes_are_refused():
    q, k, v = torch.randn(3, 1, 130, 2, 8)
    _, state = approximate_attention(q, k, v, return_state=True)
    with pytest.raises(ValueError, match=r"state.order has shape \(1, 2, 130\); .*\(1, 2, 129\)"):
        approximate_attention(q, k, v, prefix=1, state=state)
    with pytest.raises(ValueError, match="k requires gradients"):
        approximate_attention(q, k.clone().requires_grad_(), v)
