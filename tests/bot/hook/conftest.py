import pytest

from bot.hook import source


@pytest.fixture(autouse=True)
def _hook_beside_the_script(tmp_path, monkeypatch):
    (tmp_path / "gpuward_hook.py").write_text(source())
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.delenv("WORLD_SIZE", raising=False)
