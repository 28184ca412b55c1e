from hypothesis import given
from hypothesis import strategies as st

from fireyard.guest.summary import Summary

SECRET = "0123456789"


@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 40))
def test_no_part_of_a_value_is_kept_wherever_the_output_is_cut(before, after, write_size):
    summary, output = Summary(20, {"KEY": SECRET}), ("a" * before + SECRET + "z" * after).encode()
    for start in range(0, len(output), write_size):
        summary.append(output[start : start + write_size])

    first, *_, last = summary.text(["KEY"]).split("\n") * 2

    assert not set(first + last) & set(SECRET)
    assert first.startswith("a" * min(before, 10))
    assert last.endswith("z" * min(after, 10))
    assert ("[$KEY]" in first + last) == (before < 10 or after < 10)


def test_short_values_and_the_templates_variables_stay():
    summary = Summary(100, {"CI": "true", "HOME": "/home/user", "TOKEN": "hunter2"})
    summary.append(b"true /home/user hunter2 \xff")

    assert summary.text(["CI", "TOKEN"]) == "true /home/user [$TOKEN] \ufffd"
