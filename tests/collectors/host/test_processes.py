import os
import pwd
import shutil
import signal
from types import SimpleNamespace

import pytest

from collectors.host.owners import user_name
from collectors.host.processes import descendants, live_stat, read_process, read_stat, send_signal
from tests.support.processes import until


async def test_a_process_with_an_awkward_name(children, tmp_path):
    program = shutil.copy("/bin/sleep", tmp_path / "a) Z (b")
    child = children.start([program, "600"], env={"NOTE": "a=b"})
    await until(lambda: read_process(child.pid).environ)
    process = read_process(child.pid)
    assert (process.comm, process.parent, process.uid) == ("a) Z (b", os.getpid(), os.getuid())
    assert (process.argv, process.environ["NOTE"]) == ((str(program), "600"), "a=b")


async def test_descendants_less_a_branch(children):
    shell = children.start("sleep 600 & (sleep 600; :) & wait")
    await until(lambda: len(list(descendants(shell.pid))) == 3)
    [deep] = [each for each in descendants(shell.pid) if each.parent != shell.pid]
    assert len(list(descendants(shell.pid, without={deep.parent}))) == 1


@pytest.mark.parametrize("has_pidfd", [True, False])
async def test_a_later_holder_of_a_pid_is_not_signalled(children, monkeypatch, has_pidfd):
    if not has_pidfd:
        monkeypatch.delattr(os, "pidfd_open", raising=False)
    stranger, target = (children.start(["sleep", "600"]) for _ in range(2))
    current, aimed_at = read_stat(stranger.pid).id, read_stat(target.pid).id
    send_signal([current._replace(start_ticks=current.start_ticks - 1), aimed_at], signal.SIGKILL)
    await until(lambda: live_stat(aimed_at) is None)
    assert target.wait() == -signal.SIGKILL
    send_signal([aimed_at, current], signal.SIGTERM)
    assert stranger.wait(20) == -signal.SIGTERM


def test_a_name_is_found_once_the_name_service_is_back(monkeypatch):
    assert user_name(765_431) == "765431"
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="ana"))
    assert user_name(765_431) == "ana"
