import asyncio
import shutil
import tempfile

import pytest

from collectors.ssh.connection import Ssh, SshError
from tests.support.processes import until

pytestmark = pytest.mark.heavy


async def test_calls_share_one_connection_through_the_jump_host_and_close_it(
    sshd, tmp_path, monkeypatch
):
    too_long = tmp_path / ("long folder" * 10)
    too_long.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(too_long))
    host = sshd.add("gpu1")
    async with Ssh(sshd.settings()) as ssh:
        outputs = [(await ssh.run("gpu1", f"echo {n}")).output for n in range(3)]
        assert host.connections
    assert outputs == ["0\n", "1\n", "2\n"]
    assert (host.logins, sshd.jump.logins) == (1, 1)
    await until(lambda: not host.connections and not sshd.jump.connections)


@pytest.mark.parametrize("shell", ["sh", "bash"])
async def test_a_command_gets_its_arguments_whole_under_a_noisy_login(sshd, shell):
    noisy = f'printf Welcome; echo quota >&2; {shutil.which(shell)} -c "$SSH_ORIGINAL_COMMAND"'
    sshd.add("login1", login=f"{noisy}; echo Goodbye")
    words = ["it's", '"$HOME" `id` !x', "two\nlines", "*", "", "é\\"]
    script = 'printf "%s|" "$@" "$GIVEN"; printf warning >&2; exit 255'
    async with Ssh(sshd.settings()) as ssh:
        run = ssh.command_on("login1")
        finished = await run(["sh", "-c", script, "sh", *words], {"GIVEN": "a b;$c"}, 20)
        with pytest.raises(FileNotFoundError, match="no-such-squeue"):
            await run(["no-such-squeue"], {}, 20)
    assert finished.output.split("|") == [*words, "a b;$c", ""]
    assert (finished.status, finished.errors) == (255, "warning")


async def test_timeouts_and_floods_are_errors_and_the_host_is_usable_after(sshd):
    sshd.add("gpu1")
    async with Ssh(sshd.settings()) as ssh:
        with pytest.raises(TimeoutError, match="no answer within 1s"):
            await ssh.command_on("gpu1")(["sleep", "60"], {}, 1)
        with pytest.raises(SshError, match="more than 32 MiB"):
            await ssh.run("gpu1", "cat /dev/zero", 60)
        assert (await ssh.run("gpu1", "echo back")).output == "back\n"


async def test_each_failure_has_its_reason(sshd):
    impostor = sshd.add("impostor", known_key=False)
    sshd.add("closed", login="echo This account is not available; exit 1")
    sshd.add_dead("behind")
    sshd.add_dead("direct", through="none")
    reasons = {
        "impostor": "Its key has changed",
        "unlisted": "Its key is unknown",
        "behind": "jump host did not get through",
        "direct": "Connection refused",
        "closed": "account is not available",
    }
    async with Ssh(sshd.settings()) as ssh:
        for host, reason in reasons.items():
            with pytest.raises(SshError, match=reason):
                await ssh.run(host, "true")
    assert impostor.logins == 0


async def test_no_more_calls_run_at_once_than_allowed(sshd):
    lock = sshd.add("gpu1").folder / "lock"
    script = f"mkdir {lock} && sleep 0.2 && rmdir {lock}"
    async with Ssh(sshd.settings(parallel=1)) as ssh:
        calls = await asyncio.gather(*(ssh.run("gpu1", script) for _ in range(3)))
    assert [call.status for call in calls] == [0, 0, 0]
