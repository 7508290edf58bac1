"""Exponential back-off between attempts."""

import math


def next_delay_s(previous_s: float, *, first_s: float, max_s: float = math.inf) -> float:
    """Return twice the previous delay, but at least `first_s` and at most `max_s`.

    Pass 0 as `previous_s` for the first delay, and to start again after a success.
    """
    return min(max_s, max(first_s, 2 * previous_s))
