"""The conformance cases catch the faults that they are there for."""

import sys
import types

import pytest
import torch

from attn_core._conformance import Declined, cases_of, run_case
from attn_core._ops.block_sparse.reference import forward as right
from attn_core.plugin import Support


def skips_a_row(args):
    out, lse = right(args)
    unwritten = torch.empty_like(out)
    unwritten[:, 1:] = out[:, 1:]
    return unwritten, lse


def ignores_counts(args):
    return right(args._replace(k=args.k.nan_to_num(), v=args.v.nan_to_num(), counts=None))


def reads_padding(args):
    out, lse = right(args)
    return out + 0 * args.v.sum(), lse


def base_two_lse(args):
    out, lse = right(args)
    return out, lse * 1.4427


def swaps_heads(args):
    return right(args._replace(k=args.k.nan_to_num().flip(2), v=args.v.nan_to_num().flip(2)))


def scales_keys_in_16_bits(args):
    """Right in the forward, while the backward sees keys that were scaled and rounded again."""
    out, lse = right(args)
    rounded, _ = right(args._replace(k=args.k * (args.scale * 1.4427), scale=1 / 1.4427))
    return out.detach() + (rounded - rounded.detach()), lse


@pytest.fixture
def case_for(declare, monkeypatch):
    def make(forward, scenario, features=("gqa", "lse")):
        module = types.ModuleType("faulty")
        module.forward = forward
        monkeypatch.setitem(sys.modules, "faulty", module)
        dims = {"head_dim": [128], "block_size": [64]}
        supports = Support(dtypes=[torch.bfloat16], dims=dims, features=features, backward=True)
        implementation = declare("faulty", supports, op="block_sparse_attention", forward="faulty:forward")
        (case,) = (each for each in cases_of(implementation) if each.name == scenario)
        return case

    return make


@pytest.mark.parametrize(
    ("forward", "scenario", "message"),
    [
        (skips_a_row, "full_blocks", "out has 256 elements that are NaN"),
        (ignores_counts, "neighbours_with_other_counts", "lse"),
        (reads_padding, "partial_blocks", "out has .* NaN"),
        (base_two_lse, "full_blocks", "lse"),
        (swaps_heads, "gqa", "lse"),
        (scales_keys_in_16_bits, "scores_times_256", "dq"),
    ],
)
def test_a_planted_fault_fails(case_for, forward, scenario, message):
    with pytest.raises(AssertionError, match=message):
        run_case(case_for(forward, scenario), torch.device("cpu"))


def test_an_undeclared_feature_is_declined_not_failed(case_for):
    with pytest.raises(Declined, match="does not implement gqa"):
        run_case(case_for(swaps_heads, "gqa", features=()), torch.device("cpu"))
