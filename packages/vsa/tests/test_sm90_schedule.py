from hypothesis import example, given, settings
from hypothesis import strategies as st

from attn_vsa.backends.sm90_schedule import schedule


def tiles_of(item, plan, tiles):
    """As `Planner::locate` reads a schedule."""
    wide = item < plan.wide_items
    width = 3 if wide else plan.tail_width
    head, cut = divmod(item if wide else item - plan.wide_items + plan.tail_start, -(-tiles // width))
    return [(head, tile) for tile in range(cut * width, min(tiles, (cut + 1) * width))]


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 300), st.integers(1, 4000), st.sampled_from([1, 7, 114, 132]))
@example(8, 8192, 132)
def test_every_tile_is_computed_once_in_the_fewest_waves(heads, queries, multiprocessors):
    plan, tiles = schedule(heads, queries, multiprocessors), -(-queries // 64)
    covered = [each for item in range(plan.items) for each in tiles_of(item, plan, tiles)]
    assert covered == [(head, tile) for head in range(heads) for tile in range(tiles)]
    assert -(-plan.items // plan.blocks) == -(-heads * -(-tiles // 3) // multiprocessors)
