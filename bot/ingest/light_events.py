"""A fast parser for the events that arrive at every poll.

Building and freeing pydantic models would take a third of a large bot's CPU time. These events are
parsed into msgspec structs instead, which are derived from the models in `collectors.events`. A
struct has its model's fields and properties, and `isinstance` takes it for that model.

This parser is stricter than `parse_event` and the limits in `bot.ingest.limits` together. A line
that it does not take goes to those, so they alone decide what is refused, and with what message.
"""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from operator import or_
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin

import msgspec
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from bot.ingest import limits
from collectors import events

_EVENTS = (events.GpuEvent, events.ActivityEvent, events.ProgressEvent, events.JobsEvent)
# The bot's state copies the fields of these. Any other record inside an event becomes a real model,
# because the state may keep it, and a struct could not be stored.
_PARTS = (events.Gpu, events.GpuProcess, events.MigSlice, events.RankActivity, events.Job)
_BOUNDS = ("ge", "gt", "le", "lt", "min_length", "max_length")
_MAX_INT64 = 2**63 - 1  # msgspec takes no larger bound


class _Light(msgspec.Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    """The base of the structs. It offers those of a model's methods that the bot uses."""

    _model: ClassVar[type[BaseModel]]

    def as_model(self) -> BaseModel:
        return self._model.model_validate_json(msgspec.json.encode(self, enc_hook=_as_dict))

    def model_copy(self, *, update: dict[str, Any]) -> Self:
        return msgspec.structs.replace(self, **update)

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return self.as_model().model_dump(**options)

    def model_dump_json(self, **options: Any) -> str:
        if options:
            return self.as_model().model_dump_json(**options)
        return msgspec.json.encode(self, enc_hook=_as_dict).decode()

    def __eq__(self, other: object) -> bool:
        return self.as_model() == (other.as_model() if isinstance(other, _Light) else other)


def _as_dict(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json")


@cache
def _struct(model: type[BaseModel]) -> type:
    """Derive a struct from a model. Raises `TypeError` for a check that it cannot copy."""
    fields = dict(model.model_fields)
    namespace = {name: value for name, value in vars(model).items() if isinstance(value, property)}
    namespace |= {"_model": model, "__class__": property(lambda _: model)}  # type: ignore[dict-item]
    if model in _EVENTS:
        namespace["type"] = fields.pop("type").default
    others = [name for name, x in fields.items() if set(_models_in(x.annotation)) - set(_PARTS)]
    if others and model in (*_EVENTS, *_PARTS):
        namespace["__post_init__"] = _converter(others)  # type: ignore[assignment]
    members = []
    for name, field in fields.items():
        is_sample = (model, name) == (events.GpuEvent, "gpus")
        max_items = limits.MAX_GPUS if is_sample else limits.max_items((name,))
        members.append((name, _type(field.annotation, field.metadata, max_items), _default(field)))
    tag = model.model_fields["type"].default if model in _EVENTS else None
    return msgspec.defstruct(
        model.__name__, members, bases=(_Light,), namespace=namespace, kw_only=True, tag=tag
    )


def _models_in(annotation: Any) -> Iterator[type]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _converter(names: list[str]) -> Callable[[_Light], None]:
    """Return a `__post_init__` that turns the structs in these fields into models."""

    def as_models(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(as_models, value)]
        if isinstance(value, dict):
            return {key: as_models(item) for key, item in value.items()}
        return value.as_model() if isinstance(value, _Light) else value

    def convert(struct: _Light) -> None:
        for name in names:
            if value := getattr(struct, name):
                msgspec.structs.force_setattr(struct, name, as_models(value))

    return convert


def _default(field: FieldInfo) -> Any:
    if field.is_required():
        return msgspec.field()
    return field.get_default(call_default_factory=True)  # msgspec copies an empty list or dict


def _type(annotation: Any, constraints: list[Any], max_items: int = limits.MAX_ITEMS) -> Any:
    """Translate a field's type and pydantic's constraints on it, and add the limits on size."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(arguments[0], [*arguments[1:], *constraints], max_items)
    if origin in (Union, UnionType):
        choices = (x if x is NoneType else _type(x, constraints, max_items) for x in arguments)
        return reduce(or_, choices)
    bounds = _bounds(constraints)
    if origin in (list, dict):
        annotation = origin[tuple(_type(each, []) for each in arguments)]
        bounds["max_length"] = min(bounds.get("max_length", max_items), max_items)
    elif annotation is str:
        limit = limits.MAX_CHARACTERS
        bounds["max_length"] = min(bounds.get("max_length", limit), limit)
    elif annotation is int and bounds.get("lt", 0) > _MAX_INT64:
        del bounds["lt"]
        bounds["le"] = _MAX_INT64
    elif origin is None and issubclass(annotation, BaseModel):
        annotation = _struct(annotation)
    elif annotation not in (int, float, bool) and origin is not Literal:
        raise TypeError(f"Teach {__name__} the type {annotation}.")
    return Annotated[annotation, msgspec.Meta(**bounds)] if bounds else annotation


def _bounds(constraints: list[Any]) -> dict[str, Any]:
    bounds: dict[str, Any] = {}
    for each in constraints:
        if isinstance(each, FieldInfo):
            bounds |= _bounds(each.metadata)
        elif found := {name: getattr(each, name) for name in _BOUNDS if hasattr(each, name)}:
            bounds |= found
        elif not hasattr(each, "allow_inf_nan"):  # msgspec never parses those from JSON
            raise TypeError(f"Teach {__name__} the constraint {each}.")
    return bounds


_DECODER: msgspec.json.Decoder[events.Event] = msgspec.json.Decoder(
    reduce(or_, map(_struct, _EVENTS))
)


def light_event(line: bytes) -> events.Event | None:
    """Return the line's event, or None if the line must go to `parse_event`."""
    is_large = len(line) > limits.MAX_EVENT_BYTES
    if is_large and line.count(b"[") + line.count(b"{") > limits.MAX_BRACKETS:
        return None
    try:
        event = _DECODER.decode(line)
    except (ValueError, RecursionError):
        return None
    return None if is_large and event.type != "jobs" else event
