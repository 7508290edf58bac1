import os
import shutil
from pathlib import Path

import pytest

from collectors.checkpoints.space import free_bytes


def test_a_folder_not_yet_made_has_its_parents_room(tmp_path):
    expected = shutil.disk_usage(tmp_path).free
    assert free_bytes(tmp_path / "not/yet") == pytest.approx(expected, abs=2**30)


def test_blocks_reserved_for_root_do_not_count(tmp_path, monkeypatch):
    reserved = os.statvfs_result((4096, 512, 100, 30, 10, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: reserved)
    assert free_bytes(tmp_path) == 5120


def test_a_file_system_without_a_size_is_unknown():
    assert free_bytes(Path("/proc")) is None
