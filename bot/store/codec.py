"""Converts the engine's state and the archive's records to and from their stored JSON."""

from typing import Any, TypeVar, cast

from pydantic import ConfigDict, TypeAdapter

from bot.accounting.alert_record import AlertRecord, RunAnswer
from bot.accounting.ended_run import EndedRun
from bot.alerts.alert import Alert
from bot.alerts.board import Board
from bot.cancel.record import Cancel
from bot.state.gpu_time import Charges
from bot.state.node import Node
from bot.state.run import Run

T = TypeVar("T")

# A loss can be NaN, which JSON lacks, so it is stored as a string. Pydantic accepts no settings
# for a bare dataclass, only for a type that holds one, so each record is wrapped in a tuple.
_ADAPTERS: dict[type, TypeAdapter[Any]] = {
    kind: TypeAdapter(tuple[kind], config=ConfigDict(ser_json_inf_nan="strings"))  # type: ignore[valid-type]
    for kind in (Node, Run, Alert, Cancel, Board, EndedRun, AlertRecord, RunAnswer, Charges)
}


def encode(record: object, *, brief: bool = False) -> str:
    """Return the record as JSON. If `brief`, fields that have their default are left out."""
    return _ADAPTERS[type(record)].dump_json((record,), exclude_defaults=brief)[1:-1].decode()


def decode(kind: type[T], text: str) -> T:
    """Parse a stored record. Raises `ValueError` if the engine could not use it."""
    (record,) = _ADAPTERS[kind].validate_json(f"[{text}]")
    if isinstance(record, Run) and not record.parts:
        raise ValueError("a run is on no node")
    if isinstance(record, Alert) and not record.subject.nodes:
        raise ValueError("an alert is on no node")
    return cast(T, record)
