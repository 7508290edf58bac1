"""Checks from a file's own structure whether it is truncated. Nothing is unpickled."""

import json
import os
import pickle
import re
import zipfile
from enum import Enum, auto
from io import FileIO
from pathlib import Path

from collectors.checkpoints.names import extension
from collectors.common.units import MIB
from collectors.host.files import open_regular

_ZIP = b"PK\x03\x04"  # torch.save and Keras's `.keras` write zip archives
_ZIP_END = b"PK\x05\x06"  # the end-of-central-directory record, which is written last
_ZIP_END_BYTES = 22
_HDF5 = b"\x89HDF\r\n\x1a\n"
# A pickle's protocol, unless PyTorch's old format follows, which has raw tensors after its pickles.
_PICKLE = re.compile(rb"\x80[\2-\5](?!(\x95.{8})?\x8a\x0a\x6c\xfc)", re.DOTALL)
_MAX_INDEX_BYTES = 16 * MIB
# What follows a record's name where a pickle refers to a tensor: a device, a length, and the
# "persistent id" opcode. Memo opcodes lie between them.
_MEMO = rb"(?:q.|r.{4})"
_RECORD_REFERENCE = rb"%b(?:h.|j.{4}|X.\0\0\0[a-z0-9:]+?%b)(?:K.|M..|J.{4}|\x8a.{6,9})t%bQ" % (
    (_MEMO,) * 3
)


class Structure(Enum):
    """What a file's format shows about whether all of it was written."""

    WHOLE = auto()
    CUT = auto()  # truncated or damaged
    UNKNOWN = auto()  # the format cannot show it


def structure_of(path: Path) -> Structure:
    """Check a safetensors, zip, HDF5 or pickle file. Raises OSError if it cannot be read."""
    with open_regular(path) as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(64)
        kind = extension(path.name)
        if kind == "safetensors":
            whole = _safetensors_is_whole(file, head, size)
        elif _ZIP.startswith(head[:4]):  # also true for an empty file
            whole = _zip_is_whole(file, size)
        elif _HDF5.startswith(head[:8]):
            # HDF5 updates its recorded length at each flush, so a file of that length may still be
            # unfinished.
            return Structure.CUT if _hdf5_is_short(head, size) else Structure.UNKNOWN
        elif kind in ("pkl", "pickle") and _PICKLE.match(head):
            # Several pickles may follow each other in a file, so a whole one proves nothing.
            file.seek(size - 1)
            return Structure.UNKNOWN if file.read(1) == pickle.STOP else Structure.CUT
        else:
            return Structure.UNKNOWN
    return Structure.WHOLE if whole else Structure.CUT


def _safetensors_is_whole(file: FileIO, head: bytes, size: int) -> bool:
    """Return whether the file ends exactly where its JSON header puts the last tensor's end."""
    length = int.from_bytes(head[:8], "little")
    if length > min(size - 8, _MAX_INDEX_BYTES):
        return False
    file.seek(8)
    try:
        header = json.loads(file.read(length))
        ends = [each["data_offsets"][1] for name, each in header.items() if name != "__metadata__"]
        return bool(8 + length + max(ends, default=0) == size)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return False


def _zip_is_whole(file: FileIO, size: int) -> bool:
    """Return whether the archive was closed and, if it is PyTorch's, holds all its tensors."""
    file.seek(max(0, size - _ZIP_END_BYTES))
    end = file.read(_ZIP_END_BYTES)
    if len(end) < _ZIP_END_BYTES or not end.startswith(_ZIP_END):
        return False
    if int.from_bytes(end[12:16], "little") > _MAX_INDEX_BYTES:
        return True  # the central directory is too large to list
    try:
        with zipfile.ZipFile(file) as archive:
            return not _lacks_tensors(archive) and not _lacks_keras_weights(archive)
    except (zipfile.BadZipFile, ValueError, RuntimeError, EOFError, OverflowError):
        return False


def _lacks_keras_weights(archive: zipfile.ZipFile) -> bool:
    """Return whether a `.keras` archive was closed, by an exception, before its weights."""
    return {"metadata.json"} <= set(archive.namelist()) <= {"metadata.json", "config.json"}


def _lacks_tensors(archive: zipfile.ZipFile) -> bool:
    """Return whether a torch.save archive lacks tensors that its pickle refers to.

    torch.save closes its archive properly even when an exception interrupts it.
    """
    records = {each.filename.partition("/")[2]: each for each in archive.infolist()}
    pickled = records.get("data.pkl")
    if pickled is None:
        # A save that was interrupted before its pickle holds only PyTorch's own metadata.
        return ".data/serialization_id" in records and len(records) <= 3
    if pickled.compress_type != zipfile.ZIP_STORED or pickled.compress_size > _MAX_INDEX_BYTES:
        return False
    # Tensors are stored in order as `data/0`, `data/1` and so on. If the pickle refers to the next
    # number, that tensor was never written.
    next_record = str(sum(name.startswith("data/") for name in records)).encode()
    pickled_name = re.escape(b"X" + len(next_record).to_bytes(4, "little") + next_record)
    # Read the bytes directly: zipfile would reject a file that torch saved without checksums.
    assert archive.fp is not None
    archive.fp.seek(pickled.header_offset)
    content = archive.fp.read(pickled.compress_size + 1024)
    return bool(re.search(pickled_name + _RECORD_REFERENCE, content, re.DOTALL))


def _hdf5_is_short(head: bytes, size: int) -> bool:
    """Return whether the file is shorter than the end-of-file address in its superblock."""
    if len(head) < 64:
        return True
    version = head[8]
    # The width of an address and the offset of the first one depend on the superblock's version.
    # The end-of-file address is the third.
    width, addresses = (head[13], 24 + 4 * version) if version < 2 else (head[9], 12)
    offset = addresses + 2 * width
    return size < int.from_bytes(head[offset : offset + width], "little")
