import pytest

from attn_sparse_mla_v4._backends.cuda.sparse_mla import SM90_TILINGS as TILINGS
from attn_sparse_mla_v4._backends.schedule import best_cut


@pytest.mark.parametrize(
    ("queries", "heads", "entries", "expected"),
    [
        (1, 64, 512, (16, 10)),
        (16, 64, 512, (32, 4)),
        (128, 64, 512, (64, 1)),
        (16, 128, 1024, (64, 4)),
        (128, 16, 512, (16, 1)),
        (4096, 8, 512, (16, 1)),
        (4096, 128, 1024, (64, 1)),
    ],
)
def test_queries_are_cut_finer_only_while_sms_would_idle(queries, heads, entries, expected):
    tiling, splits = best_cut(queries, heads, (128, entries), TILINGS, 132)
    assert (tiling.heads, splits) == expected


def test_an_empty_selection_is_not_split():
    assert best_cut(1, 64, (0,), TILINGS, 132)[1] == 1
