from hypothesis import given
from hypothesis import strategies as st

from fireyard.guest.inodes import ChangedBytes
from fireyard.worker.history.diffs import pack_ranges

PAGE = 4096


@given(st.sets(st.integers(0, 200)), st.integers(1, 120))
def test_a_changed_page_is_never_missed_and_is_exact_while_the_ranges_fit(pages, most):
    packed = pack_ranges(((page * PAGE, (page + 1) * PAGE) for page in sorted(pages)), most)

    found = {page for page in range(202) if ChangedBytes(packed).overlaps(page * PAGE, PAGE)}

    assert len(packed) <= 16 * most
    assert found == pages if len(pages) <= most else found >= pages
