"""The delays between attempts."""

import pytest

from collectors.common.backoff import next_delay_s


def delays(count, **limits):
    found = [0]
    for _ in range(count):
        found.append(next_delay_s(found[-1], **limits))
    return found[1:]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        pytest.param({"first_s": 1, "max_s": 15}, [1, 2, 4, 8, 15, 15], id="stays-at-the-maximum"),
        pytest.param({"first_s": 0.25}, [0.25, 0.5, 1, 2, 4, 8], id="no-maximum"),
        pytest.param({"first_s": 1, "max_s": 0.5}, [0.5, 0.5], id="maximum-below-the-first"),
    ],
)
def test_each_delay_is_twice_the_last(limits, expected):
    assert delays(len(expected), **limits) == expected


def test_a_long_outage_does_not_overflow():
    assert delays(5000, first_s=1.0, max_s=15.0)[-1] == 15
