"""Reading the scalars of a TensorBoard event file.

The file is a row of records: a length, its checksum, an `Event` protocol buffer and another
checksum. Four messages' worth of field numbers spare every node a protobuf package.
"""

import math
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from collectors.logs import labels
from collectors.logs.fields import as_count
from collectors.logs.labels import Role, read_label
from collectors.logs.reading import Reading, latest_metrics
from collectors.logs.statement import LARGEST_EPOCH

_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_MOST_RECORD_BYTES = 64 * 1024  # larger ones hold images and graphs
# A short length, any checksum, and the tag of the wall time that starts every event.
_MAYBE_RECORD = re.compile(rb"(?!\0{4}).{4}\0{4}.{4}\x09", re.DOTALL)
_EVENT_STEP, _EVENT_SUMMARY, _SUMMARY_VALUE = 2, 5, 1
_VALUE_TAG, _VALUE_SIMPLE, _VALUE_TENSOR = 1, 2, 8
_TENSOR_DTYPE, _TENSOR_CONTENT, _TENSOR_FLOATS, _TENSOR_DOUBLES = 1, 4, 5, 6
_DTYPE_FORMATS = {1: "<f", 2: "<d"}


class EventReader:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self._buffer = b""
        self._skip = 0
        self._reading = Reading()
        self._lead_tag, self._lead_rank = "", -1

    def feed(self, data: bytes) -> None:
        skipped = min(self._skip, len(data))
        self._skip -= skipped
        buffer, at = self._buffer + data[skipped:], 0
        while len(buffer) - at >= _HEADER_BYTES:
            length, checksum = struct.unpack_from("<QI", buffer, at)
            if checksum != _masked_crc(buffer[at : at + 8]):
                found = _MAYBE_RECORD.search(buffer, at + 1)
                at = found.start() if found else max(at + 1, len(buffer) - _HEADER_BYTES)
                continue
            end = at + _HEADER_BYTES + length + _FOOTER_BYTES
            if length <= _MOST_RECORD_BYTES:
                if end > len(buffer):
                    break  # half written
                self._take_event(buffer[at + _HEADER_BYTES : end - _FOOTER_BYTES])
            self._skip, at = max(0, end - len(buffer)), min(end, len(buffer))
        self._buffer = buffer[at:]

    def jump(self, head: bytes, *, mid_record: bool) -> None:
        """The next bytes do not follow the last. Checksums show where a record starts."""
        self._buffer, self._skip = b"", 0

    def mark_history(self) -> None:
        """Event files tell of no errors or ends, so old records need no care."""

    def reading(self, final: bool = False) -> Reading:
        return self._reading

    def _take_event(self, record: bytes) -> None:
        try:
            event = dict(_fields(record))
            step, summary = event.get(_EVENT_STEP, 0), event.get(_EVENT_SUMMARY)
            if not isinstance(step, int) or not isinstance(summary, bytes):
                return
            scalars = list(_scalars(summary))
        except (IndexError, ValueError, struct.error):
            return  # a damaged record costs only itself
        for tag, value in scalars:
            self._take_scalar(tag, value, as_count(step))

    def _take_scalar(self, tag: str, value: float, step: int | None) -> None:
        now, label = self._reading, read_label(tag[-100:])
        if tag == "hp_metric":
            now = replace(now, trainer="lightning")
        elif label.words & labels.EVALUATION or tag.startswith("train/train_"):
            now = replace(now, side_work=now.side_work + 1)
            if label.metric and math.isfinite(value):
                name = label.name.replace("train_train_", "train_")
                now = replace(now, metrics=latest_metrics(now.metrics, {name: value}))
        elif label.role is Role.EPOCH:
            now = replace(now, epoch=value) if 0 <= value <= LARGEST_EPOCH else now
        elif tag == "train/grad_norm" and math.isnan(value) and now.loss == 0:
            now = replace(now, loss=math.nan)  # Hugging Face's Trainer writes a NaN loss as 0
        else:
            # Tags may count in different units, so one alone gives the step.
            rank = label.rank if label.role is Role.LOSS else 0
            if rank > self._lead_rank:
                self._lead_tag, self._lead_rank = tag, rank
            if tag == self._lead_tag and step is not None:
                per_epoch = tag.startswith("epoch_") and step <= LARGEST_EPOCH  # Keras
                now = replace(now, epoch=step) if per_epoch else replace(now, step=step)
                now = replace(now, loss=value) if rank else now
        self._reading = replace(now, trainer="huggingface") if tag == "train/epoch" else now


def _scalars(summary: bytes) -> Iterator[tuple[str, float]]:
    for number, message in _fields(summary):
        if number != _SUMMARY_VALUE or not isinstance(message, bytes):
            continue
        value = dict(_fields(message))
        tag, raw, layout = value.get(_VALUE_TAG), value.get(_VALUE_SIMPLE), "<f"
        if isinstance(packed := value.get(_VALUE_TENSOR), bytes):
            tensor = dict(_fields(packed))
            dtype = tensor.get(_TENSOR_DTYPE)
            if not isinstance(dtype, int) or dtype not in _DTYPE_FORMATS:
                continue
            layout = _DTYPE_FORMATS[dtype]
            places = (_TENSOR_CONTENT, _TENSOR_FLOATS, _TENSOR_DOUBLES)
            raw = next((tensor[place] for place in places if place in tensor), None)
        if (
            isinstance(tag, bytes)
            and isinstance(raw, bytes)
            and len(raw) == struct.calcsize(layout)
        ):
            # Seven digits are all that a 32-bit float has.
            yield tag.decode(errors="replace"), float(f"{struct.unpack(layout, raw)[0]:.7g}")


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        match key & 7:
            case 0:
                value, at = _varint(message, at)
                yield key >> 3, value
                continue
            case 1:
                size = 8
            case 2:
                size, at = _varint(message, at)
            case 5:
                size = 4
            case _:
                raise ValueError("unknown wire type")
        yield key >> 3, message[at : at + size]
        at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        byte = message[at + place]
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, at + place + 1
    raise ValueError("endless integer")


@lru_cache(maxsize=256)
def _masked_crc(length: bytes) -> int:
    """CRC-32C, rotated and offset as the format asks."""
    crc = 0xFFFFFFFF
    for byte in length:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
