"""A log's encoding is chosen once, from its first bytes."""

import subprocess
import sys

import pytest

from collectors.logs.lines import LineSplitter, clean, decoder_for


@pytest.mark.parametrize(
    "data",
    [
        pytest.param("été 5\n".encode(), id="utf-8"),
        pytest.param("été 5\n".encode("utf-8-sig"), id="utf-8-with-a-mark"),
        pytest.param("\ufeffété 5\n".encode("utf-16-le"), id="utf-16-le"),
        pytest.param("\ufeffété 5\n".encode("utf-16-be"), id="utf-16-be"),
        pytest.param("été 5\n".encode("latin-1"), id="latin-1"),
    ],
)
def test_a_log_may_arrive_one_byte_at_a_time(data):
    splitter = LineSplitter()
    lines = [line for byte in data for line in splitter.feed(bytes([byte]))]
    assert [clean(line) for line in lines] == ["été 5"]


def test_damaged_utf_16_costs_one_character():
    lone_surrogate = b"\x00\xd8"
    assert decoder_for(b"\xff\xfe").decode(lone_surrogate + b"5\x00") == "\ufffd5"


def test_decoding_imports_nothing_since_the_owner_may_be_unable_to_read_python():
    script = r"""
import sys
from collectors.logs.lines import LineSplitter
before = set(sys.modules)
for mark in (b"", b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"):
    LineSplitter().feed(mark + b"step 5\n\xe9\xd8")
print(sorted(set(sys.modules) - before))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")
