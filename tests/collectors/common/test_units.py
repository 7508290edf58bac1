import pytest

from collectors.common.units import format_duration, format_mib, parse_duration, plural


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        *[(90, 90), (0.5, 0.5), ("90", 90), ("0", 0), ("90s", 90), ("250ms", 0.25), ("2d", 172800)],
        *[("1h30m", 5400), (" 1H 30 min ", 5400), ("1.5 hours", 5400), (".5m", 30)],
    ],
)
def test_durations_as_people_type_them(typed, seconds):
    assert parse_duration(typed) == seconds


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "m",
        "5x",
        "-5m",
        "1h30",
        "1:30",
        "nan",
        "inf",
        -1,
        float("inf"),
        2**1024,
        True,
        None,
        [5],
    ],
    ids=lambda typed: repr(typed)[:8],
)
def test_a_bad_duration_is_shown_good_ones(typed):
    with pytest.raises(ValueError, match="1h30m"):
        parse_duration(typed)


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [(-3, "0s"), (45, "45s"), (59.6, "1m"), (190, "3m 10s"), (3601, "1h"), (187_300, "2d 4h")],
)
def test_durations_are_shown_in_two_units(seconds, shown):
    assert format_duration(seconds) == shown


def test_sizes_and_counts():
    assert [format_mib(mib) for mib in (512, 1024, 81_559)] == ["512 MiB", "1.0 GiB", "79.6 GiB"]
    assert [plural(count, "GPU") for count in (0, 1, 2000)] == ["0 GPUs", "1 GPU", "2,000 GPUs"]
