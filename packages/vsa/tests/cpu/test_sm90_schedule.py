import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from attn_vsa._backends.cuda.sm90_scheduler import one_pass_is_faster, schedule


def tiles_of(item, plan, members, heads, tiles):
    """As `Planner::locate` reads a schedule."""
    lead_per_head = -(-plan.lead_tiles // members)
    after_lead = item - heads * lead_per_head
    if after_lead < 0:
        head, cut = divmod(item, lead_per_head)
        return [(head, tile) for tile in range(plan.lead_tiles)[cut * members :][:members]]
    wide = after_lead < plan.wide_items
    width, rest = members if wide else plan.tail_width, range(plan.lead_tiles, tiles)
    head, cut = divmod(after_lead if wide else after_lead - plan.wide_items + plan.tail_start, -(-len(rest) // width))
    return [(head, tile) for tile in rest[cut * width :][:width]]


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([2, 3]),
    st.integers(1, 300),
    st.sampled_from([0, 0, 1, 4]),
    st.integers(1, 64),
    st.sampled_from([1, 7, 114, 132]),
)
@example(3, 8, 0, 128, 132)
def test_every_tile_is_computed_once_in_the_fewest_waves(members, heads, lead, rest, multiprocessors):
    plan = schedule(members, heads, lead + rest, lead, multiprocessors)
    covered = [each for item in range(plan.items) for each in tiles_of(item, plan, members, heads, lead + rest)]
    parts = (range(lead), range(lead, lead + rest))
    assert covered == [(head, tile) for part in parts for head in range(heads) for tile in part]
    after_lead = plan.items - heads * -(-lead // members)
    assert -(-after_lead // plan.blocks) == -(-heads * -(-rest // members) // multiprocessors)


@pytest.mark.parametrize(
    ("tokens", "listed", "expected"),
    [(4096, 1024, True), (4096, 960, False), (39936, 8000, True), (131072, 32768, True), (92160, 9216, False)],
)
def test_the_backward_takes_one_pass_unless_lists_are_short_or_sums_overflow_l2(tokens, listed, expected):
    assert one_pass_is_faster(tokens * 128, tokens, listed) is expected
