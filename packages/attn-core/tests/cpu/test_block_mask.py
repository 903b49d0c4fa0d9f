"""FlexAttention's block mask, and what a prepared mask keeps."""

import copy
import pickle

import pytest
import torch

from attn_core import AttentionArgs, Sequences, masks
from attn_core._ops.attention import case_forms
from attn_core.plugin import flex
from attn_core.plugin.conformance import Inputs


def args_of(queries, keys, batch=2, **options):
    q, k = (torch.zeros(batch, count, 3, 8) for count in (queries, keys))
    return AttentionArgs.checked(q, k, k, **options)


def tiles_of(counts, indices):
    is_used = torch.arange(indices.shape[3]) < counts[..., None]
    return torch.zeros_like(indices).scatter_add(3, indices.long(), is_used.int())


def check(args, shown=None):
    """Returns the numbers of partial and full tiles."""
    seen = args.visibility()
    with torch.compiler.set_stance("force_eager"):
        blocks = flex._block_mask(seen, args.mask_mod is not None)
    shape = (len(seen.q), 3, *blocks.seq_lengths)
    cells = blocks.mask_mod(*torch.meshgrid(*map(torch.arange, shape), indexing="ij"))
    assert shown is None or torch.equal(cells, shown.expand(shape))

    partial, full = (
        tiles_of(blocks.kv_num_blocks, blocks.kv_indices),
        tiles_of(blocks.full_kv_num_blocks, blocks.full_kv_indices),
    )
    assert torch.equal(tiles_of(blocks.q_num_blocks, blocks.q_indices), partial.mT)
    assert torch.equal(tiles_of(blocks.full_q_num_blocks, blocks.full_q_indices), full.mT)
    assert (partial + full).max() <= 1
    at = (..., torch.arange(shape[2])[:, None] // 128, torch.arange(shape[3]) // 128)
    assert torch.equal(full[at].bool() | (partial[at].bool() & cells), cells)
    return int(partial.sum()), int(full.sum())


@pytest.mark.parametrize("structure", [*case_forms.STRUCTURES, case_forms.documents])
@pytest.mark.parametrize("seed", range(4))
def test_structured_masks(structure, seed):
    queries, keys = [(300, 420), (512, 512), (390, 385), (129, 640)][seed]
    inputs = Inputs(torch.device("cpu"), torch.float32, {}, torch.Generator().manual_seed(seed))
    mask, shown = structure(inputs, 2, 3, queries, keys)
    check(args_of(queries, keys, mask=mask), shown)
    check(args_of(queries, keys, mask=shown), shown)
    check(args_of(queries, keys, mask=mask, causal=True), shown.tril(keys - queries))


def test_no_tile_is_listed_in_vain():
    offsets = torch.tensor([0, 256, 1024], dtype=torch.int32)
    made = masks.documents(offsets)
    ranges = made.q_ranges.repeat(3, 1)
    packed = Sequences(q_offsets=offsets, k_offsets=offsets)
    for args in (
        args_of(1024, 1024, mask=made),
        args_of(1024, 1024, mask=masks.Slices(ranges, ranges, made.types.repeat(3))),
        args_of(1024, 1024, mask=masks.dense(made, 1024, 1024)),
        args_of(1024, 1024, mask_mod=lambda b, h, i, j: ((i < 256) == (j < 256)) & (j <= i)),
        AttentionArgs.checked(*torch.zeros(3, 1024, 3, 8), sequences=packed, causal=True),
    ):
        assert check(args, masks.dense(made, 1024, 1024)) == (8, 1 + 15)
    assert check(args_of(1024, 1024, window=(128, 0))) == (15, 0)
    assert check(args_of(512, 512, mask=masks.BlockLists(torch.tensor([[[[1], [0]]]]).int(), None, (256, 256)))) == (
        0,
        8,
    )


def test_sequences_and_mods_that_depend_on_the_sequence():
    lengths = torch.tensor([[300, 140], [500, 257], [0, 130]], dtype=torch.int32)
    sequences = Sequences(q_lengths=lengths[0], k_lengths=lengths[1], k_starts=lengths[2])
    for options in ({}, {"causal": True}, {"window": (150, 20)}, {"mask_mod": lambda b, h, i, j: j < 200 * b + 70 * h}):
        check(args_of(300, 500, sequences=sequences, **options))


def test_a_mask_without_slices_hides_everything():
    ranges = torch.zeros(0, 2, dtype=torch.int32)
    assert check(args_of(130, 130, mask=masks.Slices(ranges, ranges)), torch.tensor(False)) == (0, 0)


def test_only_what_documents_has_made_counts_as_documents():
    def form(mask):
        return args_of(10, 10, mask=mask).describe().details[-3]

    made = masks.documents(torch.tensor([0, 4, 10]))
    with torch.inference_mode():
        assert form(masks.documents(torch.tensor([0, 4, 10]))) == "documents"
    assert form(made) == form(masks.Prepared(made)) == "documents"
    assert form(masks.Slices(made.q_ranges, made.k_ranges, made.types * 0)) == "Slices"
    assert form(masks.Slices(*[made.q_ranges.contiguous()] * 2, made.types)) == "Slices"
    made.types[0] = masks.FULL
    assert form(made) == "Slices"


def test_a_prepared_mask_keeps_a_plan_until_it_is_written_to():
    prepared = masks.Prepared(masks.prefix_lm(4, 10))
    first = prepared.plan("key", object)
    assert prepared.plan("key", object) is first
    assert prepared.plan("other", object) is not first
    for other in (copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared))):
        assert other.plan("key", object) is not first
    prepared.mask.types[1] = masks.FULL
    assert prepared.plan("key", object) is not first

    with torch.inference_mode():
        uncounted = masks.Prepared(masks.prefix_lm(4, 10))
    assert uncounted.plan("key", object) is not uncounted.plan("key", object)
