"""`indexer_loss` against Megatron's reference and finite differences."""

import runpy
from pathlib import Path

import libraries
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attn_sparse_mla_v4 import indexer_loss
from attn_sparse_mla_v4._ops.indexer_loss import api

MEGATRON = """
import importlib
from unittest import mock
import torch
from libraries import hollow, stub
from attn_sparse_mla_v4 import indexer_loss

variants = "megatron.core.transformer.experimental_attention_variant"
hollow("megatron.core", "megatron.core.transformer", variants)
stub(*(f"megatron.core.{name}" for name in (
    "_rank_utils", "extensions", "fp8_utils", "models", "packed_seq_params", "process_groups_config", "tensor_parallel",
    "utils", "transformer.spec_utils", "transformer.transformer_config", "transformer.module",
)), f"{variants}.dsa_kernels")
importlib.import_module("megatron.core.transformer.module").MegatronModule = torch.nn.Module
from megatron.core.transformer.experimental_attention_variant import dsa

torch.manual_seed(0)
leaves = [torch.randn(shape, requires_grad=True) for shape in ((20, 3, 16), (20, 16), (20, 3))]
q, rows, ends = torch.randn(20, 4, 32), torch.randn(20, 32), torch.arange(1, 21).int()
indices = torch.rand(20, 20).tril().topk(6).indices.int()
indices = indices.where(indices < ends[:, None], -1)
groups = mock.Mock(**{"tp.size.return_value": 1})
for is_sparse in (True, False):
    for others in (None, torch.randn(20, 4) + 2, torch.randn(20, 4) + 200):
        index_q, keys, weights = leaves
        scores = torch.einsum("th,thn->tn", weights, (index_q @ keys.T).relu())[None].clone()
        theirs = dsa.compute_dsa_indexer_loss(
            scores, indices[None].long(), q[:, None], rows[:, None, None].expand(-1, 1, 4, -1),
            0.3, 1.0, is_sparse, groups, non_compressed_lse=None if others is None else others.T[None],
        )
        form = {"indices": indices} if is_sparse else {"row_ends": ends}
        ours = indexer_loss(*leaves, q, rows, **form, scale=0.3, other_lse=others).mean()
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        gradients = [torch.autograd.grad(each, leaves) for each in (ours, theirs)]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
"""


def test_against_megatron():
    libraries.run(MEGATRON, "megatron-core")


def operands(tokens=4, keys=6, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = (tokens, 2, 8), (keys, 8), (tokens, 2), (tokens, 3, 8), (keys, 8)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


INDICES = torch.tensor([[0, 1, 1], [-1, 99, -1], [3, -1, 2], [4, 0, 2]]).int()
RANGES = {"row_starts": torch.tensor([0, 3, 2, -4]).int(), "row_ends": torch.tensor([2, 3, 5, 4]).int()}


@pytest.mark.parametrize("form", [{"indices": INDICES}, RANGES], ids=["sparse", "dense"])
def test_finite_differences_and_what_gets_no_gradient(form, monkeypatch):
    monkeypatch.setattr(api, "DENSE_CELLS", 9)
    *learners, q, rows = operands()
    assert torch.autograd.gradcheck(lambda *x: indexer_loss(*x, q, rows, **form), learners)
    learners[1].data[5] = rows.data[5] = torch.nan
    (losses := indexer_loss(*learners, q, rows, **form)).sum().backward()
    assert [losses[1].item(), q.grad, rows.grad] == [0, None, None]
    assert all(x.grad.isfinite().all() for x in learners)
    assert not learners[1].grad[5].any()


@pytest.mark.parametrize(("tokens", "keys"), [(0, 6), (4, 0)])
def test_nothing_to_learn(tokens, keys):
    inputs = operands(tokens, keys)
    (losses := indexer_loss(*inputs)).sum().backward()
    assert losses.shape == (tokens,)
    assert not any(x.any() for x in (losses, *(each.grad for each in inputs[:3])))


def test_the_dense_form_makes_no_tensor_of_all_queries_and_keys(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            self.elements = max(self.elements, getattr(result, "numel", int)())
            return result

    monkeypatch.setattr(api, "DENSE_CELLS", 2**12)
    inputs = operands(256, 256, torch.float32)
    with Largest() as largest:
        indexer_loss(*inputs).sum().backward()
    assert largest.elements < 256 * 256 / 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": INDICES[:3]}, r"indices has shape \(3, 3\); it takes \[4, M\]"),
        ({"indices": INDICES, "row_ends": RANGES["row_ends"]}, "row_ends is given with indices"),
        ({"other_lse": torch.zeros(4, 2)}, r"other_lse has shape \(4, 2\); it takes \[4, 3\]"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        indexer_loss(*operands(), **changes)


def test_the_example_learns_to_retrieve():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_retrieval.py"))
    first, *_, last = example["train"](steps=200, length=64)
    assert last.loss < 0.1 * first.loss
    assert first.recall < 0.3 < 0.95 < last.recall
