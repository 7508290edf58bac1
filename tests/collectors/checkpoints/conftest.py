import io
import json
import os
import time
import zipfile

import pytest

from collectors.checkpoints.scan import CheckpointScanner


def archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr("weights", bytes(range(256)) * 8)
    return buffer.getvalue()


def safetensors():
    header = json.dumps({"w": {"dtype": "U8", "shape": [999], "data_offsets": [0, 999]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(999)


class Tree:
    """An output folder, and one scanner that watches it on a supplied clock."""

    def __init__(self, root):
        self.root = root
        self.now = time.time()
        self._scanner = CheckpointScanner()

    def write(self, *names, content=None, cut=False):
        """Files that are whole in the format their names imply, or the first half of each."""
        for name in names:
            data = self._content(name) if content is None else content
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data[: len(data) // 2] if cut else data)
            self.now += 0.001
            os.utime(path, (self.now, self.now))

    def scan(self, after=0, **options):
        self.now += after
        return self._scanner.scan([self.root], now=self.now, **options)

    def states(self, after=0):
        return {
            str(each.path.relative_to(self.root)): (
                "complete" if each.complete else "abandoned" if each.abandoned else "growing"
            )
            for each in self.scan(after)
        }

    @staticmethod
    def _content(name):
        if name.endswith(".safetensors"):
            return safetensors()
        if name.endswith(".json"):
            return b'{"global_step": 16}'
        if name.endswith((".pt", ".pth", ".ckpt", ".bin", ".keras", ".pth.tar")):
            return archive()
        return b"some bytes"


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "run").mkdir()
    return Tree(tmp_path / "run")
