import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.processes import Children
from tests.support.restarts import Node


@pytest.fixture
def folder():
    """A folder that a second user can reach."""
    made = Path(tempfile.mkdtemp(prefix="gpuward-restart-"))
    yield made
    shutil.rmtree(made, ignore_errors=True)


@pytest.fixture
async def node(folder, tmp_path):
    """A node whose collector is running."""
    with Children() as children:
        started = Node(children, folder, tmp_path / "state")
        started.collect()
        yield started
        await started.stop_collecting()
