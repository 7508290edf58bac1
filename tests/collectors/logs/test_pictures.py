"""Turning pictures of a terminal into the text that was printed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from collectors.logs.lines import CURSOR_UP
from collectors.logs.pictures import Picture, Transcript

BAR = " 5%|# | {} [00:05<00:09, 6.37it/s]".format


def added(before, after, widths=(80, 80)):
    text = Transcript(Picture(before, widths[0])).advance(Picture(after, widths[1]))
    return text.replace("\r", "\n").strip("\n").splitlines()


@pytest.mark.parametrize(
    ("before", "after", "new"),
    [
        pytest.param("abc", "abc", "", id="unchanged"),
        pytest.param("abc", "bcde", "de", id="scrolled"),
        pytest.param("cd", "abcde", "e", id="more-history"),
        pytest.param("abc", "abCd", "Cd", id="redrawn"),
        pytest.param("abcd", "aBcD", "BD", id="redrawn-table"),
        pytest.param("abc", "xy", "xy", id="cleared"),
        pytest.param("axx", "axxxx", "xx", id="repeated"),
        pytest.param("xxxx", "xxxE", "E", id="after-a-screen-of-repeats"),
        pytest.param("1TE2", "1TE2TE", "TE", id="the-same-error-again"),
        pytest.param("sTEs", "sTEsTEs", "TEs", id="the-same-run-again"),
    ],
)
def test_only_new_lines_are_added(before, after, new):
    assert added(list(before), list(after)) == list(new)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 300)), max_size=20))
def test_each_line_is_added_once_whatever_the_depth_of_the_pictures(polls):
    lines, transcript, text = ["first"], Transcript(Picture(["first"])), ""
    for printed, overlap in polls:
        lines += [f"line {len(lines) + number}" for number in range(printed)]
        text += transcript.advance(Picture(lines[-printed - overlap :]))
    assert text.replace("\r", "").split("\n")[1:] == lines[1:]


def test_lines_that_a_resize_breaks_differently_are_not_new():
    before = ["run", "ValueError: an old error", "loading"]
    assert added(before, ["run", "ValueError: an", "old error", "loading", "x"], (80, 15)) == ["x"]


def test_only_a_bar_below_an_unfinished_one_is_nested():
    assert added([], [BAR("5/90"), BAR("1/8")]) == [BAR("5/90"), BAR("1/8") + CURSOR_UP]
    assert added([], [BAR("8/8"), BAR("5/90")]) == [BAR("8/8"), BAR("5/90")]
