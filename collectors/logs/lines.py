"""Cutting a log's bytes into lines, in the same places however the bytes arrive."""

import codecs
import re

MOST_LINE_CHARS = 4096
CURSOR_UP = "\x1b[A"

_BREAK = re.compile(r"[\r\n\x08]+")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]?|\][^\x07\x1b]{0,300}\x07?|\(B)?")
_UNUSUAL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\xa0\u2212\ufeff\udc80-\udcff]")
_TIDY = {
    **dict.fromkeys([*range(9), *range(11, 32), *range(0x7F, 0xA0), *range(0xDC80, 0xDCA0)], ""),
    **{0xDC00 + byte: chr(byte) for byte in range(0xA1, 0x100)},  # not UTF-8, so Latin-1
    0xA0: " ",
    0xDCA0: " ",
    0x2212: "-",
    0xFEFF: "",
}
_IN_A_NUMBER = "0123456789.,:/+-_" + "eE" + "kKM" + "nNaAiIfF"


def decoder_for(head: bytes) -> codecs.IncrementalDecoder:
    """`head` is the start of the file, where a byte order mark would be."""
    for mark, encoding in ((codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")):
        if head.startswith(mark):
            return codecs.getincrementaldecoder(encoding)("replace")
    return codecs.getincrementaldecoder("utf-8")("surrogateescape")


def clean(raw: str) -> str:
    """Without colours, cursor movements and control characters."""
    text = _ESCAPE.sub("", raw)
    return text.translate(_TIDY) if _UNUSUAL.search(text) else text


def without_last_number(line: str) -> str:
    """For a line that was cut short: its last number may be missing digits."""
    return line.rstrip(_IN_A_NUMBER)


class LineSplitter:
    """Keeps only the start of a very long line."""

    def __init__(self, head: bytes = b"", *, mid_line: bool = False) -> None:
        self.unfinished = ""
        self._decoder = decoder_for(head) if head else None
        self._undecoded = b""
        self._mid_line = mid_line

    def feed(self, data: bytes) -> list[str]:
        if self._decoder is None:
            data = self._undecoded + data
            if data in (b"", b"\xff", b"\xfe"):  # perhaps half a byte order mark
                self._undecoded = data
                return []
            self._decoder = decoder_for(data)
        # Truncating a file under its writer leaves a hole of NULs.
        text = self._decoder.decode(data).replace("\0", "")
        *lines, rest = _BREAK.split(self.unfinished + text)
        if self._mid_line:
            if not lines:
                return []
            lines, self._mid_line = lines[1:], False
        self.unfinished = rest[:MOST_LINE_CHARS]
        return [line[:MOST_LINE_CHARS] for line in lines if line]
