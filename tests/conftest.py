import gc
import os
import shutil

import pytest

from tests.standins.nvml import NvmlStandIn
from tests.standins.slack.server import SlackStandIn
from tests.support.processes import Children

# Fixtures that tests in several folders use.
pytest_plugins = [
    f"tests.support.{name}"
    for name in (
        "charts",
        "clusters",
        "kubernetes",
        "links",
        "machine",
        "operations",
        "sshd",
        "stored",
        "team",
    )
]

_OUTSIDE = ("GPUWARD_", "SLACK_", "SLURM_", "SGE_", "XDG_STATE_HOME", "PYTHONUNBUFFERED")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail any test that would be skipped")
    parser.addoption("--light", action="store_true", help="skip the tests marked heavy")


def pytest_configure(config):
    # Old names are kept for users' programs. gpuward's own code must use the current ones.
    config.addinivalue_line("filterwarnings", "error:gpuward renamed:DeprecationWarning")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests live until the end, so the garbage collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.config.getoption("--light") and item.get_closest_marker("heavy"):
        pytest.skip("heavy: slow, or needs real schedulers or servers. Use HEAVY=1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"would be skipped: {report.longrepr[2]}"
    # xdist crashes on captured text that is not UTF-8, which tests of odd paths produce.
    report.sections = [
        (name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections
    ]
    return report


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path_factory):
    """No test sees the real home, tokens or proxies, and logs are buffered as users' are."""
    for name in list(os.environ):
        if name.startswith(_OUTSIDE) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    (home / "empty.toml").touch()
    monkeypatch.setenv("GPUWARD_CONFIG", str(home / "empty.toml"))


@pytest.fixture
def nvml(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in driver needs a C compiler")
    return NvmlStandIn(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
async def slack():
    async with SlackStandIn() as stand_in:
        yield stand_in
    # pytest shows this only if the test has failed.
    for message in stand_in.messages[-30:]:
        print(f"Slack {message.ts} in thread {message.thread_ts}: {message.text[:300]!r}")
    assert stand_in.violations == []


@pytest.fixture
def children():
    with Children() as started:
        yield started
