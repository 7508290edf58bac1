"""Numbers in CSV files, as spreadsheets in different locales write them."""

import pytest

from collectors.logs.reader import LogReader


def read(text):
    reader = LogReader()
    reader.feed(text.encode())
    reading = reader.reading()
    return reading.step, reading.loss


@pytest.mark.parametrize(
    ("separator", "rows", "step", "loss"),
    [
        (",", '"1,400",0.52', 1400, 0.52),
        (",", '"1,400", "0.52"', 1400, 0.52),
        (",", '"1,40,000",0.52', 140_000, 0.52),
        (",", '1400,"1,400.5"', 1400, 1400.5),
        (",", '7,"1,400"', 7, 1400),
        (",", '7,"0,52"', 7, 0.52),
        (",", '6,"1,52"\n7,"1,400"', 7, 1.4),
        (",", "100.000,0.52", 100, 0.52),
        (",", '7,"0.1,0.2"', None, None),
        (";", "1,400;0.52", 1400, 0.52),
        (";", "1.400;0,52", 1400, 0.52),
        (";", "1.400;1,400", 1400, 1.4),
        (";", "1400;1.400,5", 1400, 1400.5),
        (";", "1\N{NO-BREAK SPACE}400;5,2E-01", 1400, 0.52),
        (";", "1 400;0,52", 1400, 0.52),
        (";", "1'400;0.52", 1400, 0.52),
        (";", "7;1.400", 7, 1.4),
        (";", "6;999.5\n7;1,400", 7, 1400),
        ("\t", "1,400\t0,52", 1400, 0.52),
        ("\t", "7\t1,400", None, None),
    ],
)
def test_separators_in_numbers(separator, rows, step, loss):
    assert read(f"step{separator}loss\n{rows}\n") == (step, loss)


def test_a_quoted_field_may_hold_the_separator():
    assert read('"name, full",step,loss\n"bert, ""large""",1400,0.52\n') == (1400, 0.52)
