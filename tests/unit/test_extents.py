from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from fireyard.system.extents import Extent, unshared_ranges

layouts = st.lists(st.sampled_from(["hole", None, 0, 7]), max_size=12)


def extents(layout):
    """Neighbouring blocks of one kind make one extent."""
    edges = [
        n for n in range(len(layout) + 1) if n in (0, len(layout)) or layout[n] != layout[n - 1]
    ]
    return (Extent(a, b, layout[a]) for a, b in pairwise(edges) if layout[a] != "hole")


@given(layouts, layouts)
def test_only_blocks_that_are_surely_the_same_are_passed_over(ours, theirs):
    found = [
        block for span in unshared_ranges(extents(ours), extents(theirs)) for block in range(*span)
    ]

    ours, theirs = (layout + ["hole"] * (12 - len(layout)) for layout in (ours, theirs))
    assert found == [n for n in range(12) if ours[n] != theirs[n] or ours[n] is None]
