"""Reads the scalars of a TensorBoard event file.

The file is a sequence of records: a length, its checksum, an `Event` protocol buffer and another
checksum. Only four message types are needed, so they are decoded here, and nodes need no protobuf
package.
"""

import math
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from collectors.logs import labels
from collectors.logs.fields import as_count
from collectors.logs.figures import LARGEST_EPOCH
from collectors.logs.labels import Role, read_label
from collectors.logs.losses import Losses
from collectors.logs.reading import Reading, latest_metrics

_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_MAX_RECORD_BYTES = 64 * 1024  # larger records hold images and graphs, and are skipped
# Finds the next record after a skip or damage. It matches a non-zero length below 4 GiB, any
# checksum, and the tag of the wall time that starts every event.
_MAYBE_RECORD = re.compile(rb"(?!\0{4}).{4}\0{4}.{4}\x09", re.DOTALL)
# Field numbers in TensorFlow's Event, Summary, Summary.Value and TensorProto messages.
_EVENT_STEP, _EVENT_SUMMARY, _SUMMARY_VALUE = 2, 5, 1
_VALUE_TAG, _VALUE_SIMPLE, _VALUE_TENSOR = 1, 2, 8
_TENSOR_DTYPE, _TENSOR_CONTENT, _TENSOR_FLOATS, _TENSOR_DOUBLES = 1, 4, 5, 6
_DTYPE_FORMATS = {1: "<f", 2: "<d"}  # struct formats for DT_FLOAT and DT_DOUBLE


class EventReader:
    """An incremental parser for one event file, with the same methods as `LogReader`."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._buffer = b""
        self._bytes_to_skip = 0  # the rest of an oversized record
        self._reading = Reading()
        # A step's gradient norm is written after its loss, so the state before that loss is kept.
        self._losses = self._earlier_losses = Losses()
        self._lead_tag, self._lead_rank = "", -1

    def feed(self, data: bytes) -> None:
        """Parse the file's next bytes, which may end anywhere in a record."""
        skipped = min(self._bytes_to_skip, len(data))
        self._bytes_to_skip -= skipped
        buffer, offset = self._buffer + data[skipped:], 0
        while len(buffer) - offset >= _HEADER_BYTES:
            length, checksum = struct.unpack_from("<QI", buffer, offset)
            if checksum != _masked_crc(buffer[offset : offset + 8]):
                found = _MAYBE_RECORD.search(buffer, offset + 1)
                offset = found.start() if found else max(offset + 1, len(buffer) - _HEADER_BYTES)
                continue
            end = offset + _HEADER_BYTES + length + _FOOTER_BYTES
            if length <= _MAX_RECORD_BYTES:
                if end > len(buffer):
                    break  # the rest of the record has not arrived yet
                self._take_event(buffer[offset + _HEADER_BYTES : end - _FOOTER_BYTES])
            self._bytes_to_skip, offset = max(0, end - len(buffer)), min(end, len(buffer))
        self._buffer = buffer[offset:]

    def jump(self, head: bytes, *, mid_record: bool) -> None:
        """Prepare for bytes that do not follow the last ones. `feed` finds the next record."""
        self._buffer, self._bytes_to_skip = b"", 0

    def mark_history(self) -> None:
        """Do nothing: an event file reports no errors or ends that could be an earlier run's."""

    def reading(self, final: bool = False) -> Reading:
        losses = self._losses
        return replace(
            self._reading,
            loss=losses.value,
            bad_losses=losses.bad,
            loss_printed_as_zero=losses.printed_as_zero,
        )

    def _take_event(self, record: bytes) -> None:
        try:
            event = dict(_fields(record))
            step, summary = event.get(_EVENT_STEP, 0), event.get(_EVENT_SUMMARY)
            if not isinstance(step, int) or not isinstance(summary, bytes):
                return
            scalars = list(_scalars(summary))
        except (IndexError, ValueError, struct.error):
            return  # skip only this damaged record
        for tag, value in scalars:
            self._take_scalar(tag, value, as_count(step))

    def _take_scalar(self, tag: str, value: float, step: int | None) -> None:
        """Update the reading from one scalar, such as `train/loss` or `eval/accuracy`."""
        reading, label = self._reading, read_label(tag[-100:])
        if tag == "hp_metric":  # Lightning logs this placeholder at the start
            reading = replace(reading, trainer="lightning")
        elif label.words & labels.EVALUATION or tag.startswith("train/train_"):
            # An evaluation, or Hugging Face's final summary (`train/train_loss`).
            reading = replace(reading, side_work=reading.side_work + 1)
            if label.role is Role.LOSS and label.rank > labels.PART_LOSS and label.evaluation:
                self._losses = self._losses.with_evaluation(value)
            if label.metric and math.isfinite(value):
                name = label.name.replace("train_train_", "train_")
                reading = replace(reading, metrics=latest_metrics(reading.metrics, {name: value}))
        elif label.role is Role.EPOCH:
            if 0 <= value <= LARGEST_EPOCH:
                reading = replace(reading, epoch=value)
        elif tag == "train/grad_norm" and math.isnan(value) and self._losses.printed == 0:
            self._losses = self._earlier_losses.with_loss(0, nan_gradient=True)
        else:
            # Tags may count their steps in different units, so only one tag gives the step. It is
            # the loss with the highest priority, or else the first tag seen.
            rank = label.rank if label.role is Role.LOSS else 0
            if rank > self._lead_rank:
                self._lead_tag, self._lead_rank = tag, rank
            if tag == self._lead_tag and step is not None:
                # Keras's `epoch_loss` has the epoch as its step.
                per_epoch = tag.startswith("epoch_") and step <= LARGEST_EPOCH
                reading = replace(reading, epoch=step) if per_epoch else replace(reading, step=step)
                if label.role is Role.LOSS:
                    self._earlier_losses, self._losses = self._losses, self._losses.with_loss(value)
        if tag == "train/epoch":
            reading = replace(reading, trainer="huggingface")
        self._reading = reading


def _scalars(summary: bytes) -> Iterator[tuple[str, float]]:
    """Yield the tag and value of each scalar in a `Summary`, be it a plain value or a tensor."""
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
            field_numbers = (_TENSOR_CONTENT, _TENSOR_FLOATS, _TENSOR_DOUBLES)
            raw = next((tensor[key] for key in field_numbers if key in tensor), None)
        if (
            isinstance(tag, bytes)
            and isinstance(raw, bytes)
            and len(raw) == struct.calcsize(layout)
        ):
            # Round to the seven significant digits that a 32-bit float has.
            yield tag.decode(errors="replace"), float(f"{struct.unpack(layout, raw)[0]:.7g}")


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Yield the number and raw value of each field of a protocol buffer message."""
    offset = 0
    while offset < len(message):
        key, offset = _varint(message, offset)
        match key & 7:  # the wire type
            case 0:  # a variable-length integer
                value, offset = _varint(message, offset)
                yield key >> 3, value
                continue
            case 1:  # 64 bits
                size = 8
            case 2:  # a length, and then that many bytes
                size, offset = _varint(message, offset)
            case 5:  # 32 bits
                size = 4
            case _:
                raise ValueError("unknown wire type")
        yield key >> 3, message[offset : offset + size]
        offset += size


def _varint(message: bytes, offset: int) -> tuple[int, int]:
    """Decode the variable-length integer at `offset`. Return it and the offset after it."""
    value = 0
    for place in range(10):
        byte = message[offset + place]
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, offset + place + 1
    raise ValueError("endless integer")


@lru_cache(maxsize=256)
def _masked_crc(length: bytes) -> int:
    """Return the checksum of a record's length: CRC-32C, rotated and offset as the format asks."""
    crc = 0xFFFFFFFF
    for byte in length:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
