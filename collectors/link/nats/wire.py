"""The subjects, and what a message in the stream holds.

Each subject has its node's name as its third token, so that permissions can keep nodes apart.
"""

import gzip
import zlib
from collections.abc import Iterable
from urllib.parse import quote, unquote

from collectors.link.frames import MOST_MESSAGE_BYTES

STREAM = "GPUWARD"
EVENTS = "gpuward.events"  # from a node into the stream
HELLO = "gpuward.hello"  # from a node to the bot
INBOX = "gpuward.inbox"  # the replies to both
REQUESTS = "gpuward.requests"  # from the bot to one life of a node's collector
ANSWERS = "gpuward.answers"  # and back
BOT_INBOX = "gpuward.bot"
# The node's clock, from a collector that has not yet been able to compare it with the bot's.
UNCHECKED_CLOCK = "Gpuward-Clock"
STORE_S = 3.0  # how long a collector waits for the stream to take a message


def subject(kind: str, node: str, *more: str) -> str:
    # A dot would end the token, and let `gpu1` reach into the subjects of `gpu1.lab`.
    # nats-py loses replies to an inbox whose name is not ASCII.
    return ".".join([kind, quote(node).replace(".", "~"), *more])


def node_of(subject: str) -> str:
    return unquote(subject.split(".")[2].replace("~", "."))


def pack(lines: Iterable[bytes]) -> bytes:
    return gzip.compress(b"\n".join(lines), compresslevel=6, mtime=0)


def unpack(data: bytes) -> bytes:
    """Raises `ValueError`."""
    unzipper = zlib.decompressobj(wbits=31)
    try:
        lines = unzipper.decompress(data, MOST_MESSAGE_BYTES)
    except zlib.error:
        raise ValueError("it is not gzipped JSON Lines") from None
    if not unzipper.eof:
        raise ValueError(f"it is cut short, or over {MOST_MESSAGE_BYTES // 2**20} MiB unpacked")
    return lines
