import os
import signal

import pytest

from collectors.host.children import CommandResult, OutputTooLargeError, capture_output
from collectors.host.processes import read_process
from tests.support.processes import until


async def shell(script, **options):
    options = {"timeout_s": 30, "max_bytes": 1000} | options
    return await capture_output(["sh", "-c", script], os.environ, **options)


async def test_input_reaches_the_command_and_both_streams_come_back():
    result = await shell(r"cat; printf '\377' >&2; exit 3", stdin="é\n".encode())
    assert result == CommandResult(3, "é\n", "\ufffd")


@pytest.mark.parametrize("drain_s", [None, 10])
@pytest.mark.parametrize("fd", [1, 2])
async def test_output_is_whole_up_to_the_bound_and_an_error_beyond_it(fd, drain_s):
    result = await shell(f"head -c 1000 /dev/zero >&{fd}", drain_s=drain_s)
    assert len(result.output + result.errors) == 1000
    with pytest.raises(OutputTooLargeError):
        await shell(f"head -c 1001 /dev/zero >&{fd}", drain_s=drain_s)


async def test_a_flooding_command_dies_with_its_children(tmp_path):
    file = tmp_path / "pid"
    with pytest.raises(OutputTooLargeError):
        await shell(f"sleep 300 & echo $! >{file}; cat /dev/zero")
    await until(lambda: read_process(int(file.read_text())) is None)


async def test_output_written_after_the_exit_is_awaited():
    assert (await shell("echo early; (sleep 0.3; echo late) &")).output == "early\nlate\n"


async def test_pipes_that_never_close_are_a_timeout_and_their_holder_is_killed(tmp_path):
    file = tmp_path / "pid"
    with pytest.raises(TimeoutError):
        await shell(f"sleep 300 & echo $! >{file}", timeout_s=2)
    await until(lambda: read_process(int(file.read_text())) is None)


async def test_with_a_drain_time_the_holder_of_the_pipes_is_left_running():
    holder = int((await shell("sleep 300 & echo $!", drain_s=0.2)).output)
    assert read_process(holder) is not None
    os.kill(holder, signal.SIGKILL)
