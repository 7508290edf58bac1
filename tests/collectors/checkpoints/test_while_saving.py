"""Real writers, looked at in the middle of their saves, and copies of what they wrote."""

import json
import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from collectors.checkpoints.scan import CheckpointScanner

pytestmark = pytest.mark.heavy

FILES = [".metadata", "__0_0.distcp", "__1_0.distcp"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    for library in ("torch", "accelerate", "orbax"):
        if find_spec(library) is None:
            pytest.skip(f"{library} is not installed")
    folder = tmp_path_factory.mktemp("saving")
    subprocess.run(
        [sys.executable, Path(__file__).with_name("saving_writers.py")],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    return folder


def completeness(folder):
    return [each.complete for each in CheckpointScanner().scan([folder], now=time.time() + 100_000)]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("in-place", [False] * 5 + [True]),
        ("nested", [False] * 5 + [True]),
        ("async", [False] * 5 + [True]),
        ("ranks", [False, False, True]),
        ("accelerate", [False, False, True] * 2),
        ("orbax", [False, True]),
    ],
)
def test_a_save_is_complete_only_at_its_end(written, case, expected):
    assert json.loads((written / "looks.json").read_text())[case] == expected


@pytest.mark.parametrize("order", [FILES, FILES[::-1]], ids=["metadata-first", "metadata-last"])
def test_a_copy_is_complete_once_every_file_is_there(written, tmp_path, order):
    stages = []
    for name in order:
        time.sleep(0.02)  # so that the files' times differ
        shutil.copyfile(written / "ranks/ckpt" / name, tmp_path / name)
        stages.append(any(completeness(tmp_path)))
    assert stages == [False, False, True]


@pytest.mark.parametrize("option", ["-r", "-a"])
@pytest.mark.parametrize("case", ["ranks", "nested", "accelerate", "orbax"])
def test_a_copied_folder_is_complete(written, tmp_path, case, option):
    subprocess.run(["cp", option, written / case, tmp_path], check=True)
    assert completeness(tmp_path) == [True]


@pytest.mark.parametrize("name", FILES)
def test_a_short_file_shows_whatever_the_times_are(written, tmp_path, name):
    folder = shutil.copytree(written / "ranks/ckpt", tmp_path / "ckpt")
    os.truncate(folder / name, (folder / name).stat().st_size - 1)
    for path in folder.iterdir():
        os.utime(path, (1e9, 1e9))
    assert completeness(tmp_path) == [False]
