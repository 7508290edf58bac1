"""The NATS subjects that gpuward uses, and the encoding of a message in the JetStream stream.

A node's subjects have the node's name as their third token. NATS permissions can therefore stop
one node from publishing or reading as another.
"""

import gzip
import zlib
from collections.abc import Iterable
from urllib.parse import quote, unquote

from collectors.common.units import MIB
from collectors.link.frames import MAX_MESSAGE_BYTES

STREAM = "GPUWARD"  # the JetStream stream that stores events; unrelated to an event's `stream`

# The prefixes of subjects.
EVENTS = "gpuward.events"  # a collector's events, which the stream stores
HELLO = "gpuward.hello"  # a collector's `Hello` to the bot
INBOX = "gpuward.inbox"  # replies to a collector: JetStream's to EVENTS, and the bot's to HELLO
REQUESTS = "gpuward.requests"  # the bot's `Call` to one collector process
ANSWERS = "gpuward.answers"  # that collector's `Result`
BOT_INBOX = "gpuward.bot"  # JetStream's deliveries and replies to the bot

# A header that holds the node's time of sending. A collector sets it until a bot has answered a
# `Hello`, because until then the collector cannot correct clock skew itself.
UNCHECKED_CLOCK = "Gpuward-Clock"
PUBLISH_TIMEOUT_S = 3.0  # how long a collector waits for the stream to store a message


def subject(kind: str, node: str, *more: str) -> str:
    """Join a prefix, the escaped node name and any further tokens into a subject."""
    # Dots become `~`. A dot would end the token, and give `gpu1` access to `gpu1.lab`'s subjects.
    # The name is percent-encoded, because nats-py loses replies to an inbox that is not ASCII.
    return ".".join([kind, quote(node).replace(".", "~"), *more])


def node_of(subject: str) -> str:
    """Return the node name in a subject that `subject()` built."""
    return unquote(subject.split(".")[2].replace("~", "."))


def pack(lines: Iterable[bytes]) -> bytes:
    """Encode events as one message of gzipped JSON Lines."""
    # With a fixed `mtime`, a resent message has the same bytes and so the same message id.
    return gzip.compress(b"\n".join(lines), compresslevel=6, mtime=0)


def unpack(data: bytes) -> bytes:
    """Decompress a message into JSON Lines. Raises `ValueError` if it is invalid or too large."""
    unzipper = zlib.decompressobj(wbits=31)  # 31 selects the gzip format
    try:
        lines = unzipper.decompress(data, MAX_MESSAGE_BYTES)
    except zlib.error:
        raise ValueError("it is not gzipped JSON Lines") from None
    if not unzipper.eof:
        raise ValueError(f"it is cut short, or over {MAX_MESSAGE_BYTES // MIB} MiB unpacked")
    return lines
