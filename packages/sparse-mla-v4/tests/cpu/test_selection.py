import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attn_sparse_mla_v4 import IndexKeys, entry_slots, index_logits, learned_topk, select_entries, selection_workspace

KEYS = 24


def draw(lead, is_paged):
    """Small whole numbers, so that every order of summation gives the same logits, and many of them tie."""
    torch.manual_seed(0)
    q, codes = (torch.randint(-2, 3, (*shape, 16)).to(torch.float8_e4m3fn) for shape in ((*lead, 2), (KEYS,)))
    keys = IndexKeys(codes, torch.ones(KEYS))
    if is_paged:
        keys = IndexKeys(codes.view(6, 4, 16), torch.ones(6, 4), torch.randint(6, (lead[0], 6)).int())
    bounds = {"row_starts": torch.randint(8, lead).int(), "row_ends": torch.randint(KEYS + 1, lead).int()}
    return (q, keys, torch.randint(-1, 3, (*lead, 2)).float()), bounds


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 100])
@pytest.mark.parametrize("lead", [(5,), (5, 3), (0,), (2, 0)])
@pytest.mark.parametrize("is_paged", [False, True])
def test_the_workspace_does_not_change_the_selection(is_paged, lead, rows):
    arguments, bounds = draw(lead, is_paged)
    expected = learned_topk(index_logits(*arguments, **bounds), 6, **{name: x.flatten() for name, x in bounds.items()})
    out = torch.full_like(expected, -7)
    assert select_entries(*arguments, 6, **bounds, out=out, max_workspace=4 * KEYS * rows) is out
    assert torch.equal(out, expected)


def test_no_keys_select_nothing():
    (q, keys, weights), _ = draw((3,), False)
    assert select_entries(q, IndexKeys(keys.codes[:0], keys.scales[:0]), weights, 2).tolist() == [[-1, -1]] * 3


def test_the_workspace_at_a_million_tokens_is_what_was_told_beforehand():
    allocated = []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                allocated.append(result.nbytes)
            return result

    with torch.device("meta"):
        q, codes = (torch.empty(*shape, 128, dtype=torch.float8_e4m3fn) for shape in ((4096, 64), (2**18,)))
        arguments = q, IndexKeys(codes, torch.empty(2**18)), torch.empty(4096, 64)
        out = torch.empty(4096, 1024, dtype=torch.int32)
    with Allocations():
        select_entries(*arguments, 1024, out=out)
    assert sum(allocated) == selection_workspace(4096, 2**18) == 256 * 2**20


def test_a_small_call_takes_only_what_it_needs():
    assert selection_workspace(3, 100) == 1200
    assert selection_workspace(3, 100, max_workspace=1199) == 800


def test_a_workspace_too_small_for_one_query():
    (arguments, _), out = draw((3,), False), torch.zeros(3, 2, dtype=torch.int32)
    with pytest.raises(ValueError, match="max_workspace is 95; it takes at least 96"):
        select_entries(*arguments, 2, out=out, max_workspace=95)
    assert not out.any()


def test_out_must_not_overlap_what_a_later_part_reads():
    (q, keys, weights), _ = draw((3,), False)
    with pytest.raises(ValueError, match="out overlaps weights"):
        select_entries(q, keys, weights, 2, out=weights.view(torch.int32), max_workspace=4 * KEYS)


@pytest.mark.parametrize("sequences", [None, torch.tensor([2, 0, -1, 2, 7])])
def test_a_block_table_gives_the_slots_of_the_positions(sequences):
    torch.manual_seed(0)
    logits, ends = torch.randn(5, KEYS), torch.tensor([24, 3, 0, 17, 24], dtype=torch.int32)
    paging = {"block_table": torch.randint(-1, 9, (5, 5)).int(), "page_size": 4, "sequences": sequences}
    slots = learned_topk(logits, 6, row_ends=ends, **paging)
    assert torch.equal(slots, entry_slots(learned_topk(logits, 6, row_ends=ends), **paging))
    assert (slots >= 0).any()


TABLE = torch.zeros(3, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ordered": None}, "ordered is None"),
        ({"page_size": 4}, "block_table is None; page_size and sequences go with one"),
        ({"sequences": torch.arange(3)}, "block_table is None"),
        ({"block_table": TABLE}, "page_size is None"),
        ({"block_table": TABLE, "page_size": 0}, "page_size is 0"),
        ({"block_table": TABLE[:2], "page_size": 4}, r"block_table has shape \(2, 2\); it takes \[3, M\]"),
        ({"block_table": TABLE[:, :0], "page_size": 4}, "at least one element"),
        ({"block_table": TABLE.long(), "page_size": 4}, "block_table .*int64"),
        ({"block_table": TABLE, "page_size": 4, "sequences": torch.arange(2)}, r"sequences has shape \(2,\)"),
    ],
)
def test_bad_options_of_the_topk_are_named_before_anything_is_written(options, message):
    out = torch.full((3, 2), -7, dtype=torch.int32)
    with pytest.raises((TypeError, ValueError), match=message):
        learned_topk(torch.randn(3, KEYS), 2, out=out, **options)
    assert (out == -7).all()


@pytest.mark.parametrize("most", [0, 5, KEYS, 99])
@pytest.mark.parametrize("is_paged", [False, True])
def test_max_keys_cuts_each_range_and_shrinks_the_workspace(is_paged, most):
    arguments, bounds = draw((5, 3), is_paged)
    expected = select_entries(
        *arguments, 6, **bounds | {"row_ends": bounds["row_ends"].minimum(bounds["row_starts"] + most)}
    )
    got = select_entries(*arguments, 6, **bounds, max_keys=most, max_workspace=4 * max(min(most, KEYS), 1))
    assert torch.equal(got, expected)
