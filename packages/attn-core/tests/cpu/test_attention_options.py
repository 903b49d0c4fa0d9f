"""Masks, sequences and score options of `attention`, on the reference."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

from attn_core import Sequences, attention, masks
from attn_core._ops.attention.cases import SCENARIOS
from attn_core.plugin.conformance import Inputs


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def picture(mask, queries, keys):
    return " ".join("".join(str(int(x)) for x in row) for row in masks.dense(mask, queries, keys)[0, 0])


@pytest.mark.parametrize("name", [name for name in SCENARIOS if "dropout" not in name])
def test_the_reference_and_its_gradients_equal_the_scenarios_plain_attention(name):
    problem = SCENARIOS[name](
        Inputs(torch.device("cpu"), torch.float64, {"head_dim": 8}, torch.Generator().manual_seed(0))
    )
    qkv = [x.detach().requires_grad_() for x in problem.qkv]
    got, expected = problem.function(*qkv, **problem.options), problem.plain(*qkv)
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), qkv) for x in (got, expected)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_cap_alibi_and_sink_against_flex_attention():
    q, k, v = torch.randn(3, 2, 9, 2, 16, generator=torch.Generator().manual_seed(0))
    slopes, sink = torch.tensor([0.5, 0.1]), torch.tensor([1.0, -torch.inf])
    expected, aux = flex_attention(
        *(x.transpose(1, 2) for x in (q[:, 4:], k, v)),
        lambda s, b, h, i, j: 2 * (s / 2).tanh() - slopes[h] * (i + 4 - j).abs(),
        return_aux=AuxRequest(lse=True),
    )
    out, lse = attention(q[:, 4:], k, v, softcap=2, alibi_slopes=slopes, sink=sink, return_lse=True)
    torch.testing.assert_close(lse, aux.lse.mT.logaddexp(sink))
    torch.testing.assert_close(out, expected.transpose(1, 2) * (aux.lse.mT - lse).exp()[..., None])


def test_dropout_keeps_the_mean_and_a_sink_gets_a_gradient():
    torch.manual_seed(0)
    q, v, sink = torch.zeros(1, 400, 1, 8), torch.ones(1, 400, 1, 8), torch.zeros(1, requires_grad=True)
    out = attention(q, q, v, dropout=0.5)
    assert 0.02 < out.std() < 0.1
    assert abs(out.mean() - 1) < 0.02
    attention(q[:, :1], q[:, :1], v[:, :1], sink=sink)[0, 0, 0, 0].backward()
    assert sink.grad.item() == pytest.approx(-0.25)


@pytest.mark.parametrize(
    ("kind", "wide", "tall"),
    [
        (0, "1111 1111", "11 11 11"),
        (1, "1110 1111", "00 10 11"),
        (2, "1111 0111", "11 01 00"),
        (3, "1110 0111", "00 00 00"),
    ],
)
def test_the_four_types_of_slice(kind, wide, tall):
    assert picture(masks.Slices(ints([0, 2]), ints([0, 4]), ints(kind)), 2, 4) == wide
    assert picture(masks.Slices(ints([0, 3]), ints([0, 2]), ints(kind)), 3, 2) == tall


def test_the_constructors():
    assert picture(masks.documents(ints(0, 2, 2, 3)), 3, 3) == "100 110 001"
    assert picture(masks.documents(ints(0, 2, 3), causal=False), 3, 3) == "110 110 001"
    assert picture(masks.prefix_lm(2, 4), 4, 4) == "1100 1100 1110 1111"
    assert picture(masks.hstu(1, 2, 3, group=2), 6, 6) == "111000 110000 111000 111100 111110 111001"
    assert picture(masks.multi_token_step(3, 1, block=2), 4, 5) == "11000 11100 11011 11011"


def test_the_options_compile_into_one_graph():
    q = torch.randn(9, 2, 8)

    def both(q):
        packed = attention(q, q, q, causal=True, sequences=Sequences(q_offsets=OFFSETS, k_offsets=OFFSETS))
        return packed, attention(q[None], q[None], q[None], mask=masks.documents(OFFSETS))[0]

    torch.testing.assert_close(*torch.compile(both, fullgraph=True, backend="aot_eager")(q))


OFFSETS, X = ints(0, 4, 9), torch.ones(1, 9, 2, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": masks.Slices(ints([0, 10]), ints([0, 9]))}, r"mask.q_ranges\[0, 1\] is 10; it takes 0 to 9"),
        ({"mask": masks.Slices(ints([0, 9]), ints([5, 2]))}, r"the length of mask.k_ranges\[0\] is -3"),
        ({"mask": masks.Slices(ints([0, 9]), ints([0, 9]), ints(4))}, r"mask.types\[0\] is 4; it takes 0 to 3"),
        ({"mask": masks.Slices(ints([0, 9]), ints([0, 9], [0, 1]))}, r"mask.k_ranges has shape \(2, 2\)"),
        ({"mask": masks.Intervals(ints([0] * 9, [0] * 9))}, r"mask.bounds has shape \(2, 9\); it takes .* an odd n"),
        ({"mask": masks.BlockLists(ints([[[0], [0]]]))}, r"it takes \[1 or 1, 2 or 1, 1, M\]"),
        ({"mask": masks.BlockLists(ints([[[0]]]), block_size=128)}, "mask.block_size is 128"),
        ({"mask": "causal"}, "mask has type str"),
        ({"sequences": Sequences(k_lengths=ints(10))}, r"sequences.k_lengths\[0\] is 10; it takes 0 to 9"),
        ({"sequences": Sequences(k_lengths=ints(1, 1))}, r"for 1 sequences it takes \(1,\)"),
        ({"sequences": Sequences(q_offsets=OFFSETS)}, r"with offsets it takes \[tokens, heads, head_dim\]"),
        ({"sequences": Sequences(), "mask": X[0, 0, 0, :1] > 0}, "mask is given with sequences"),
        ({"softcap": 0}, "softcap is 0"),
        ({"dropout": 1}, "dropout is 1"),
        ({"sink": torch.ones(3)}, r"sink has shape \(3,\); it takes \(2,\)"),
        ({"score_mod": 3}, "score_mod is 3"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attention(X, X, X, **options)


@pytest.mark.parametrize(
    ("offsets", "message"), [((1, 4, 9), r"q_offsets\[0\] is 1"), ((0, 5, 4), "a step of"), ((0, 4, 10), "is 10")]
)
def test_bad_offsets(offsets, message):
    with pytest.raises(ValueError, match=message):
        attention(X[0], X[0], X[0], sequences=Sequences(q_offsets=ints(*offsets), k_offsets=OFFSETS))
