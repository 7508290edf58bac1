"""Settings, keys and published events keep their exact text, however they were saved."""

import pytest

from collectors.common.settings import decode_saved_text

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "text",
    [
        pytest.param('[slack]\nchannel = "#a"\n', id="ascii"),
        pytest.param('[server]\nstate_dir = "/home/søren"\n', id="one-accent"),
        pytest.param('[server]\ntoken = "p£ss§w€rd"\n', id="symbols"),
        pytest.param('{"type": "error", "node": "n1", "text": "€5 josé"}', id="event"),
        pytest.param('# coding: cp1252\nchannel = "#équipe"\n', id="declares-an-encoding"),
        pytest.param("# padding\n" * 30_000 + 'channel = "#équipe"\n', id="late-accent"),
    ],
)
def test_text_is_decoded_exactly(text, encoding):
    assert decode_saved_text(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("data", "text"),
    [
        pytest.param(b"", "", id="empty"),
        pytest.param(b"a", "a", id="one-byte"),
        pytest.param(b"\xef\xbb\xbf", "", id="only-a-utf-8-mark"),
        pytest.param(b"\xff\xfe", "", id="only-a-utf-16-mark"),
        pytest.param(b'a = "\xe9"\n\x1a', 'a = "é"\n\x1a', id="dos-end-of-file"),
        pytest.param(b"# \x81\na = 1\n", "# \x81\na = 1\n", id="another-code-page"),
        pytest.param(b"0\x82\x01\x00\x02\x03", "0‚\x01\x00\x02\x03", id="binary"),
    ],
)
def test_short_and_damaged_files_raise_no_error(data, text):
    assert decode_saved_text(data) == text
