"""What travels beside events: as text on the WebSocket, and as requests and replies on NATS."""

from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from collectors.events import Name, Record
from collectors.requests import Answer

PATH = "/v1/link"
MOST_BYTES = 16 * 2**20  # in one event, and in one request's body
MOST_MESSAGE_BYTES = MOST_BYTES + 2**20
PING_S = 10.0
MISSED_PINGS = 3


class Hello(Record):
    """The collector's first frame, and on NATS its ping. The bot sends `Pong` or `Refused`."""

    kind: Literal["hello"] = "hello"
    node: Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")]
    stream: Name
    process: Name  # where a person would find it
    sent: FiniteFloat
    ping_s: FiniteFloat = PING_S


class Refused(Record):
    kind: Literal["refused"] = "refused"
    reason: str


class Ping(Record):
    """From the collector."""

    kind: Literal["ping"] = "ping"
    sent: FiniteFloat


class Pong(Record):
    kind: Literal["pong"] = "pong"
    sent: FiniteFloat  # the ping's, on the node's clock
    time: FiniteFloat  # on the bot's clock
    applied: int = -1  # on the WebSocket, the latest `seq` that the bot has acted on
    life: str = ""  # on NATS, changes whenever the bot may have forgotten something


class Call(Record):
    """From the bot. With no request, it asks only whether the collector is alive."""

    kind: Literal["call"] = "call"
    number: int
    request: dict[str, Any] | None = None  # untyped, as it may be from a later release


class Result(Record):
    kind: Literal["result"] = "result"
    number: int
    answer: Answer | None = None


Frame = Hello | Refused | Ping | Pong | Call | Result

_ADAPTER: TypeAdapter[Frame] = TypeAdapter(Annotated[Frame, Field(discriminator="kind")])


def parse_frame(text: str | bytes) -> Frame | None:
    """None for a frame that this release cannot read."""
    try:
        return _ADAPTER.validate_json(text)
    except ValidationError:
        return None
