import asyncio
import os
import pty
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from collectors.host.files import as_seen_by, open_regular, printable, read_whole
from collectors.host.lanes import in_thread
from collectors.host.owners import Owner
from tests.support.processes import NOBODY, needs_root


def test_regular_files_are_read_up_to_a_limit(tmp_path):
    (tmp_path / "log").write_bytes(b"step 1")
    (tmp_path / "link").symlink_to("log")
    assert read_whole(tmp_path / "link", 6) == b"step 1"
    assert read_whole(tmp_path / "log", 5) is None
    assert read_whole(tmp_path / "missing", 5) is None


def test_pipes_terminals_and_folders_are_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"typed\n")
    for path in (tmp_path / "fifo", os.ttyname(terminal), "/dev/zero", tmp_path):
        with pytest.raises(OSError, match="Not a regular file"):
            open_regular(path)
    assert select.select([terminal], [], [], 20)[0]
    assert os.read(terminal, 10) == b"typed\n"
    os.close(keyboard)
    os.close(terminal)


def test_names_that_are_not_utf8_can_be_shown():
    assert printable("/out/\udcff") == "/out/\ufffd"


@pytest.fixture
def public():
    """A folder that other users can enter."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@needs_root
@pytest.mark.parametrize(
    ("group", "mode", "readable"),
    [(0, 0o600, False), (0, 0o640, False), (4242, 0o640, True), (4243, 0o640, False)],
)
async def test_files_are_opened_with_the_owners_rights(public, group, mode, readable):
    file, link = public / "private", public / "train.log"
    file.write_bytes(b"text")
    os.chown(file, 0, group)
    file.chmod(mode)
    link.symlink_to(file)
    os.lchown(link, NOBODY, NOBODY)
    groups = os.getgroups()
    os.setgroups([4243])  # a group of this process, which the owner must not inherit
    try:
        found = await in_thread(lambda: read_whole(link, 9), Owner(NOBODY, NOBODY, (4242,)))
        assert os.getgroups() == [4243]
    finally:
        os.setgroups(groups)
    assert found == (b"text" if readable else None)
    assert read_whole(link, 9) == await in_thread(lambda: read_whole(link, 9)) == b"text"


@needs_root
async def test_a_thread_that_serves_several_owners_keeps_nobodys_rights(public):
    owners = [Owner(4001, 4001, (4242,)), Owner(4002, 4002, ()), Owner(4003, 4242, ()), None]
    for name, user, group, mode in (("own", 4001, 0, 0o600), ("team", 0, 4242, 0o040)):
        (public / name).write_bytes(b"text")
        os.chown(public / name, user, group)
        (public / name).chmod(mode)

    def readable():
        return [name for name in ("own", "team") if read_whole(public / name, 9)]

    found = await asyncio.gather(*(in_thread(readable, owner) for owner in owners * 2))
    assert found == [["own", "team"], [], ["team"], ["own", "team"]] * 2


@needs_root
def test_failing_to_become_an_owner_spoils_no_later_call():
    program = f"""
import asyncio, os
from collectors.host.lanes import in_thread
from collectors.host.owners import Owner
async def main():
    os.setuid({NOBODY})
    calls = [in_thread(lambda: "read", who) for who in (Owner(4001, 4001, (4242,)), None)]
    print(*map(repr, await asyncio.gather(*calls, return_exceptions=True)))
asyncio.run(main())
"""
    said = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=30)
    assert said == "PermissionError('cannot take on the groups of user 4001') 'read'\n"


@pytest.fixture
def settle(children):
    """Runs some shell lines, and gives the pid of a process that stays where they left it."""

    def start(lines, *prefix, **options):
        command = [*prefix, "/bin/sh", "-ec", f"{lines}\necho ready; exec /bin/sleep 600"]
        child = children.start(command, stdout=subprocess.PIPE, **options)
        with child.stdout:
            assert child.stdout.readline() == b"ready\n"
        return child

    return start


def test_paths_of_an_ordinary_process(settle, tmp_path):
    (tmp_path / "scratch/ana").mkdir(parents=True)
    (tmp_path / "link").symlink_to("scratch/ana")
    (tmp_path / "loop").symlink_to("loop")
    child = settle("", cwd=tmp_path, env={"HOME": str(tmp_path / "scratch")})
    for named, expected in {
        str(tmp_path): tmp_path,
        "./not/made/yet/": tmp_path / "not/made/yet",
        "~/out": tmp_path / "scratch/out",
        "link/out": tmp_path / "link/out",
        "link/../out": tmp_path / "scratch/out",
        "loop/out": None,
    }.items():
        assert as_seen_by(child.pid, named) == expected, named
    (tmp_path / "~/out").mkdir(parents=True)
    assert as_seen_by(child.pid, "~/out") == tmp_path / "~/out"
    child.kill()
    child.wait()
    assert [as_seen_by(child.pid, named) for named in ("/", "/out", "out", "~")] == [None] * 4


@needs_root
async def test_paths_are_found_with_the_owners_rights(settle, public):
    child = settle("", cwd=public, user=NOBODY, group=NOBODY, extra_groups=[])
    (public / "closed").mkdir(mode=0o700)
    owner = Owner(NOBODY, NOBODY, ())
    for named in ("out", "closed/out"):
        assert await in_thread(lambda n=named: as_seen_by(child.pid, n), owner) == public / named


@pytest.fixture
def contain(settle):
    if subprocess.run(["unshare", "-m", "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs the right to make a mount namespace")
    return lambda lines, **options: settle(lines, "unshare", "-m", **options).pid


@needs_root
def test_a_bind_mount_is_named_by_its_source_and_a_tmpfs_through_proc(contain, tmp_path):
    for name in ("my data", "bound", "own"):
        (tmp_path / name).mkdir()
    lines = "mount --bind 'my data' bound; mount -t tmpfs none own; echo in >own/log; cd bound"
    pid = contain(lines, cwd=tmp_path)
    (tmp_path / "own/log").write_text("out")
    assert as_seen_by(pid, f"{tmp_path}/bound") == tmp_path / "my data"
    assert as_seen_by(pid, "not/yet") == tmp_path / "my data/not/yet"
    assert as_seen_by(pid, "../own/log").read_text() == "in\n"


@needs_root
@pytest.mark.parametrize("enter", ["pivot_root . old; exec", "exec chroot ."])
def test_paths_under_another_root(contain, tmp_path, enter):
    for name in ("data", "image/project", "image/mnt", "image/old"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "image/project/link").symlink_to("/mnt")
    lines = f"""
        mount --bind image image; mount --bind data image/mnt; cd image
        for each in bin lib lib64 usr; do
            if [ -d /$each ]; then mkdir $each; mount --bind -o ro /$each $each; fi
        done
        {enter} /bin/sh -c 'cd /project; echo ready; exec /bin/sleep 600'
    """
    pid = contain(lines, cwd=tmp_path)
    assert as_seen_by(pid, "/project/not/yet") == tmp_path / "image/project/not/yet"
    assert as_seen_by(pid, "out") == tmp_path / "image/project/out"
    assert as_seen_by(pid, "/mnt/out") == tmp_path / "data/out"
    assert as_seen_by(pid, "link/out") == tmp_path / "data/out"
    assert as_seen_by(pid, str(Path(f"/proc/{pid}/cwd").readlink())) == tmp_path / "image/project"
