import pytest

from tests.support.databases import VERSION_1, run_sql


@pytest.fixture
def stored(tmp_path):
    """The path of a database of version 1, alone in its state folder."""
    (tmp_path / "state").mkdir()
    path = tmp_path / "state/gpuward.db"
    run_sql(path, VERSION_1.read_text())
    return path
