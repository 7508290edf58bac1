"""Frames: the control messages of a link, which is everything that it carries except events.

A frame is one JSON object, whose `kind` selects one of the classes below. On the WebSocket, frames
are text messages and events are binary messages. On NATS, frames are requests and replies.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from collectors.common.units import MIB
from collectors.events import Name, Record
from collectors.requests import Answer

PATH = "/v1/link"  # where the bot serves the WebSocket
MAX_BYTES = 16 * MIB  # the limit for one event, and for the body of one `POST /v1/events`
MAX_MESSAGE_BYTES = MAX_BYTES + MIB  # room for the largest event and the rest of its batch
PING_S = 10.0  # the time between a collector's pings
MISSED_PINGS = 3  # a link counts as dead after this many ping intervals of silence


class Hello(Record):
    """A collector's first frame, which claims a node name. The bot replies `Pong` or `Refused`.

    On NATS, the collector repeats this frame as its ping.
    """

    kind: Literal["hello"] = "hello"
    # Written as `{1,100}`, the limit would make the compiled pattern take megabytes of memory.
    node: Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=100)]
    stream: Name  # the same id as in the collector's events
    process: Name  # the collector's pid and host, shown to people if two collectors claim one name
    sent: FiniteFloat  # Unix time, on the node's clock
    ping_s: FiniteFloat = PING_S  # the time between this collector's pings


class Refused(Record):
    """The bot's rejection of a `Hello`. The collector reports the reason and exits."""

    kind: Literal["refused"] = "refused"
    reason: str


class Ping(Record):
    """A collector's check that the WebSocket is alive. The bot replies `Pong`."""

    kind: Literal["ping"] = "ping"
    sent: FiniteFloat  # Unix time, on the node's clock


class Pong(Record):
    """The bot's reply to a `Hello` or a `Ping`. The collector measures clock skew from it."""

    kind: Literal["pong"] = "pong"
    sent: FiniteFloat  # the `sent` of that frame, plus any time for which the bot held a `Hello`
    time: FiniteFloat  # Unix time, on the bot's clock
    applied: int = -1  # WebSocket only: acknowledges events up to this `seq`, which were applied
    # NATS only: an id of the bot's connection. A new id means that the bot may have restarted and
    # lost some state, so the collector sends its runs' descriptions again.
    life: str = ""


class Call(Record):
    """A request from the bot to a collector, which replies with a `Result`.

    A call with no request only checks that the collector is alive.
    """

    kind: Literal["call"] = "call"
    number: int  # pairs the call with its result
    # Left untyped, so that a collector can parse the frame and refuse a later release's request.
    request: dict[str, Any] | None = None


class Result(Record):
    """A collector's reply to a `Call`."""

    kind: Literal["result"] = "result"
    number: int  # the call's number
    answer: Answer | None = None  # None if the call had no request


Frame = Hello | Refused | Ping | Pong | Call | Result

_ADAPTER: TypeAdapter[Frame] = TypeAdapter(Annotated[Frame, Field(discriminator="kind")])


def parse_frame(text: str | bytes) -> Frame | None:
    """Parse a frame from JSON. Returns None if the frame is invalid or of an unknown kind."""
    try:
        return _ADAPTER.validate_json(text)
    except ValidationError:
        return None
