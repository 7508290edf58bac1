"""A held process runs as usual, but its parent learns of its exit only after the release."""

import signal
import sys

from collectors.cancel.container_hold import ContainerHolds
from collectors.host.processes import read_stat, send_signal
from tests.support.processes import needs_root, until

pytestmark = needs_root

# The shell stands for the container's runtime. The tracer must not be the parent itself.
TRAINER = (
    "import os, signal, time; signal.signal(15, lambda *_: exit(7)); "
    "print(os.getpid(), flush=True); time.sleep(99)"
)


async def test_signals_still_work_and_the_exit_waits(children, tmp_path):
    log = tmp_path / "log"
    runtime = children.start(f'{sys.executable} -c "{TRAINER}"; exit $?', log=log)
    pid = int(await until(log.read_text))
    holds, process = ContainerHolds(), read_stat(pid).id
    holds.hold(process)
    for number, states in ((signal.SIGSTOP, "Tt"), (signal.SIGCONT, "S"), (signal.SIGTERM, "Z")):
        send_signal([process], number)
        await until(lambda states=states: read_stat(pid).state in states)
    holds.hold(process)
    assert (read_stat(pid).state, runtime.poll()) == ("Z", None)
    holds.release(process)
    assert runtime.wait(60) == 7
