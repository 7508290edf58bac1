"""Decodes a log's bytes and splits them into lines, however the bytes are divided into reads."""

import codecs
import re

import webencodings

MAX_LINE_CHARS = 4096
CURSOR_UP = "\x1b[A"

# Progress bars redraw after a carriage return or backspaces, so those end a line too.
_LINE_BREAK = re.compile(r"[\r\n\x08]+")
# Terminal escape sequences: colours and cursor movements, window titles, and a charset reset.
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]?|\][^\x07\x1b]{0,300}\x07?|\(B)?")
# The characters that _REPLACEMENTS changes. Most lines have none, and a search is faster
# than translating.
_NEEDS_REPLACING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\xa0\u2212\ufeff\udc80-\udcff]")
# surrogateescape decodes a byte that is not valid UTF-8 as 0xDC00 plus that byte.
_REPLACEMENTS = {
    # Control characters, except tab and newline.
    **dict.fromkeys([*range(9), *range(11, 32), *range(0x7F, 0xA0), *range(0xDC80, 0xDCA0)], ""),
    **{0xDC00 + byte: chr(byte) for byte in range(0xA1, 0x100)},  # shown as Latin-1
    0xA0: " ",  # no-break space
    0xDCA0: " ",  # no-break space in Latin-1
    0x2212: "-",  # minus sign
    0xFEFF: "",  # byte order mark
}
# Digits and separators, exponents, suffixes as in 10k, and the letters of "nan" and "inf".
_NUMBER_CHARACTERS = "0123456789.,:/+-_" + "eE" + "kKM" + "nNaAiIfF"


def decoder_for(head: bytes) -> codecs.IncrementalDecoder:
    """Return a decoder for any part of the log whose first bytes are `head`.

    A log is UTF-8 unless its byte order mark says UTF-16. The decoder keeps the mark, and `clean`
    removes it.
    """
    # webencodings loads its codecs at import. Loading a codec here could fail, because this runs
    # with the rights of the log's owner, who may be unable to read Python's files.
    _, encoding = webencodings.decode(head, webencodings.UTF8)
    # surrogateescape keeps invalid bytes for `clean`, but it raises on damaged UTF-16.
    errors = "surrogateescape" if encoding is webencodings.UTF8 else "replace"
    decoder: codecs.IncrementalDecoder = encoding.codec_info.incrementaldecoder(errors)
    return decoder


def clean(raw: str) -> str:
    """Remove escape sequences and control characters, and normalise spaces and minus signs."""
    if raw.isprintable() and "\u2212" not in raw:
        return raw
    text = _ESCAPE.sub("", raw)
    return text.translate(_REPLACEMENTS) if _NEEDS_REPLACING.search(text) else text


def without_last_number(line: str) -> str:
    """Remove the number at the end of a line that was cut short, since it may lack digits."""
    return line.rstrip(_NUMBER_CHARACTERS)


class LineSplitter:
    """Splits a stream of bytes into non-empty lines of at most MAX_LINE_CHARS characters.

    The rest of a longer line is dropped. To start partway through a file, pass the file's first
    bytes as `head`, which decides the encoding. With `mid_line`, the text before the first line
    break is dropped.
    """

    def __init__(self, head: bytes = b"", *, mid_line: bool = False) -> None:
        self.unfinished = ""  # the text after the last line break
        self._decoder = decoder_for(head) if head else None
        self._undecoded = b""
        self._mid_line = mid_line

    def feed(self, data: bytes) -> list[str]:
        """Take the next bytes, and return the lines that they complete."""
        if self._decoder is None:
            data = self._undecoded + data
            # One non-ASCII byte is too little to choose an encoding by.
            if not data or (len(data) == 1 and not data.isascii()):
                self._undecoded = data
                return []
            self._decoder = decoder_for(data)
        # Truncating a file under its writer leaves a hole of NULs.
        text = self._decoder.decode(data).replace("\0", "")
        *lines, rest = _LINE_BREAK.split(self.unfinished + text)
        if self._mid_line:
            if not lines:
                return []
            lines, self._mid_line = lines[1:], False
        self.unfinished = rest[:MAX_LINE_CHARS]
        return [line[:MAX_LINE_CHARS] for line in lines if line]
