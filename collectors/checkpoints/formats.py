"""Telling from a file's own structure whether all of it is there. Nothing is unpickled."""

import json
import os
import re
import zipfile
from enum import Enum, auto
from io import FileIO
from pathlib import Path

from collectors.checkpoints.names import extension
from collectors.host.files import open_regular
from collectors.units import MIB

_ZIP = b"PK\x03\x04"
_ZIP_END = b"PK\x05\x06"
_ZIP_END_BYTES = 22
_HDF5 = b"\x89HDF\r\n\x1a\n"
_MOST_INDEX_BYTES = 16 * MIB
# How a pickle refers to a tensor's record, after the record's name: a device, a length, and
# the "persistent id" opcode. Memo opcodes lie between.
_MEMO = rb"(?:q.|r.{4})"
_RECORD_REFERENCE = rb"%b(?:h.|j.{4}|X.\0\0\0[a-z0-9:]+?%b)(?:K.|M..|J.{4}|\x8a.{6,9})t%bQ" % (
    (_MEMO,) * 3
)


class Structure(Enum):
    WHOLE = auto()
    CUT = auto()
    UNKNOWN = auto()  # the format does not say


def structure_of(path: Path) -> Structure:
    with open_regular(path) as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(64)
        kind = extension(path.name)
        if kind == "safetensors":
            whole = _safetensors_is_whole(file, head, size)
        elif _ZIP.startswith(head[:4]):  # an empty file too
            whole = _zip_is_whole(file, size)
        elif _HDF5.startswith(head[:8]):
            # The length is brought up to date at each flush, so reaching it proves nothing.
            return Structure.CUT if _hdf5_is_short(head, size) else Structure.UNKNOWN
        else:
            return Structure.UNKNOWN
    return Structure.WHOLE if whole else Structure.CUT


def _safetensors_is_whole(file: FileIO, head: bytes, size: int) -> bool:
    length = int.from_bytes(head[:8], "little")
    if length > min(size - 8, _MOST_INDEX_BYTES):
        return False
    file.seek(8)
    try:
        header = json.loads(file.read(length))
        ends = [each["data_offsets"][1] for name, each in header.items() if name != "__metadata__"]
        return bool(8 + length + max(ends, default=0) == size)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return False


def _zip_is_whole(file: FileIO, size: int) -> bool:
    file.seek(max(0, size - _ZIP_END_BYTES))
    end = file.read(_ZIP_END_BYTES)
    if len(end) < _ZIP_END_BYTES or not end.startswith(_ZIP_END):
        return False
    if int.from_bytes(end[12:16], "little") > _MOST_INDEX_BYTES:
        return True  # too many records to list
    try:
        with zipfile.ZipFile(file) as archive:
            return not _lacks_tensors(archive)
    except (zipfile.BadZipFile, ValueError, RuntimeError, EOFError, OverflowError):
        return False


def _lacks_tensors(archive: zipfile.ZipFile) -> bool:
    """torch.save closes its archive properly even when an exception interrupts it."""
    records = {each.filename.partition("/")[2]: each for each in archive.infolist()}
    pickled = records.get("data.pkl")
    if pickled is None:
        return ".data/serialization_id" in records and len(records) <= 3
    if pickled.compress_type != zipfile.ZIP_STORED or pickled.compress_size > _MOST_INDEX_BYTES:
        return False
    following = str(sum(name.startswith("data/") for name in records)).encode()
    named = re.escape(b"X" + len(following).to_bytes(4, "little") + following)
    # Read past zipfile, whose checksum test would fail files that torch saved without one.
    assert archive.fp is not None
    archive.fp.seek(pickled.header_offset)
    content = archive.fp.read(pickled.compress_size + 1024)
    return bool(re.search(named + _RECORD_REFERENCE, content, re.DOTALL))


def _hdf5_is_short(head: bytes, size: int) -> bool:
    if len(head) < 64:
        return True
    version = head[8]
    width, addresses = (head[13], 24 + 4 * version) if version < 2 else (head[9], 12)
    at = addresses + 2 * width
    return size < int.from_bytes(head[at : at + width], "little")
