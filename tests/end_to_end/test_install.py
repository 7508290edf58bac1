"""The demo, after installing from a git URL, for which pip builds and installs a wheel."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.processes import until

ROOT = Path(__file__).parents[2]
# Taken before the fixtures hide the proxies and the home folder, which pip may need.
INSTALLER_ENVIRONMENT = dict(os.environ)

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, env=INSTALLER_ENVIRONMENT)
    assert result.returncode == 0, result.stderr


def as_git_url(sources):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ("git", "-C", sources, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *step)
    return f"git+file://{sources}"


async def test_installed_elsewhere_the_demo_and_serve_work(children, tmp_path):
    sources, venv, scratch = tmp_path / "sources", tmp_path / "venv", tmp_path / "scratch"
    for name in ("bot", "collectors"):
        shutil.copytree(ROOT / name, sources / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, sources)
    run(sys.executable, "-m", "venv", venv)
    run(
        venv / "bin/pip",
        "install",
        "--no-compile",
        "-c",
        ROOT / "constraints.txt",
        as_git_url(sources),
    )
    shutil.rmtree(sources)
    scratch.mkdir()

    def start(command):
        log, env = (
            tmp_path / f"{command}.log",
            {"TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": ""},
        )
        return children.start([venv / "bin/gpuward", command], log=log, env=env, cwd=scratch), log

    (demo, demo_log), (serve, serve_log) = start("demo"), start("serve")
    await until(lambda: "has stalled" in demo_log.read_text(), 90, what=demo_log.read_text)
    trainers = psutil.Process(demo.pid).children()
    await until(lambda: demo.poll() is not None, 90)
    shown = demo_log.read_text()
    assert demo.returncode == 0, shown
    for words in ("Simulated GPU", "is slow on", "GPU clash on", "Saved and cancelled sweep"):
        assert words in shown
    assert re.search(r"resnet .* has resumed, and is at step \d+", shown)
    assert trainers and not any(each.is_running() for each in trainers)
    assert list(scratch.iterdir()) == []
    assert "Watching" in serve_log.read_text()
    serve.terminate()
    assert serve.wait(10) == 0
