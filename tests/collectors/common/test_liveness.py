import asyncio

import pytest

from collectors.common import liveness
from collectors.common.settings import ConfigError
from tests.support.processes import until


async def test_the_file_comes_back_after_a_probe_has_removed_it(tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "_INTERVAL_S", 0.01)
    path = tmp_path / "alive"
    task = asyncio.create_task(liveness.keep_creating(path))
    for _ in range(2):
        await until(path.exists)
        path.unlink()
    task.cancel()


async def test_a_path_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"--alive-file: cannot write .*No such file"):
        await liveness.keep_creating(tmp_path / "missing/alive")
