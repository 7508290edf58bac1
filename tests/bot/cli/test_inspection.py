import json
import os
from pathlib import Path

import pytest

from bot.cli.inspection import show
from tests.support.serve import gpuward

EXPECTED = Path(__file__).parents[2] / "collectors/logs/samples/expected.json"
READINGS = json.loads(EXPECTED.read_text())


@pytest.mark.parametrize("name", READINGS)
def test_it_agrees_with_the_labelled_logs(name, capsys):
    show(str(EXPECTED.with_name(name)), None, as_json=True)
    found = json.loads(capsys.readouterr().out)
    expected = {key: value for key, value in READINGS[name].items() if key != "source"}
    assert {key: found[key] for key in expected} == expected


async def test_a_users_pattern_is_used(tmp_path):
    (tmp_path / "odd.log").write_text("sweep 12: energy -3.5\n")
    (tmp_path / "c.toml").write_text(
        "collector.log_patterns = ['sweep (?P<step>\\d+): energy (?P<loss>\\S+)']"
    )
    result = await gpuward("inspect", tmp_path / "odd.log", "--config", tmp_path / "c.toml")
    assert result.stdout.split()[1:] == ["Step:", "12", "Loss:", "-3.5"]


@pytest.mark.heavy
@pytest.mark.parametrize("target", ["missing.log", "fifo", "4000000"])
async def test_what_cannot_be_inspected_is_a_usage_error(tmp_path, target):
    os.mkfifo(tmp_path / "fifo")
    result = await gpuward("inspect", target, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert target in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("model_step_40.pt", b"PK\x03\x04 cut short", "growing"),
        ("embeddings.pt", b"PK\x03\x04", "no checkpoint by itself"),
        ("folder", None, "No log or checkpoint"),
        ("a.log", b"", "It is empty"),
        ("a.png", b"\x89PNG\0\0\0", "not text"),
        ("a.log", "hello\n".encode("utf-16"), "log_patterns"),
        ("a.log", b"ValueError: bad\nstep 5 loss 0.5\n", "Error before last steps: ValueError"),
    ],
)
def test_what_it_says_fits_the_target(tmp_path, capsys, name, content, said):
    path = tmp_path / name
    path.mkdir() if content is None else path.write_bytes(content)
    show(str(path), None, as_json=False)
    shown = " ".join(capsys.readouterr().out.split())
    assert said in shown
    assert ("log_patterns" in shown) == (said == "log_patterns")


def test_a_checkpoint_at_step_0_shows_its_step(tmp_path, capsys):
    (tmp_path / "step_0.pt").touch()
    show(str(tmp_path), None, as_json=False)
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["growing", "0"]


def test_a_link_to_a_checkpoint_shows_that_checkpoint(tmp_path, capsys):
    (tmp_path / "ep0-ba100-rank0.pt").touch()
    (tmp_path / "latest-rank0.pt").symlink_to("ep0-ba100-rank0.pt")
    show(str(tmp_path / "latest-rank0.pt"), None, as_json=True)
    assert [each["step"] for each in json.loads(capsys.readouterr().out)["checkpoints"]] == [100]
