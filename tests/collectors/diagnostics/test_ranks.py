"""What a collector reports of real processes, without py-spy or with a script in its place."""

import asyncio
import json
import os
import signal
import sys
import time

import pytest

from collectors.diagnostics import ranks as sampling
from collectors.diagnostics.flight_recorder import find_dumps
from collectors.diagnostics.places import place, waiting_for
from collectors.host import processes, stacks
from collectors.host.processes import read_process, read_stat
from collectors.host.stacks import Frame
from collectors.runs.local import describe
from tests.support.processes import install_script, until

# A launcher's ranks: 4 sleeps, 5 is for the test to stop, 6 exits, and 7 stays in state D, as a
# process does until its child has called exec. That child is blocked in opening a FIFO.
LAUNCH = """
export WORLD_SIZE=8 LOCAL_WORLD_SIZE=4
mkfifo fifo
RANK=4 LOCAL_RANK=0 sleep 300 & echo $! >> pids
RANK=5 LOCAL_RANK=1 sleep 300 & echo $! >> pids
RANK=6 LOCAL_RANK=2 true &
RANK=7 LOCAL_RANK=3 "$PYTHON" -c "import os
os.posix_spawn('/bin/true', ['true'], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 9, 'fifo', 0, 0)])" &
echo $! >> pids
wait
"""


@pytest.fixture
async def run(children, tmp_path, monkeypatch):
    install_script(tmp_path, "mpirun", LAUNCH)
    variables = {"PYTHON": sys.executable, "HOME": str(tmp_path), "XDG_CACHE_HOME": ""}
    launcher = children.start([tmp_path / "mpirun"], cwd=tmp_path, env=variables)
    listed = tmp_path / "pids"
    await until(lambda: listed.exists() and len(listed.read_text().split()) == 3)
    pids = [*map(int, listed.read_text().split())]
    await until(lambda: all(read_stat(pid).comm == "sleep" for pid in pids[:2]))
    await until(lambda: processes.children(pids[2]))
    os.kill(pids[1], signal.SIGSTOP)
    await until(lambda: read_stat(pids[1]).state == "T")
    monkeypatch.setattr(sampling, "_GAP_S", 0.01)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", "/nowhere")
    # Only the first rank is on a GPU.
    ranks = [read_process(pids[0])]
    return describe(read_process(launcher.pid), ranks, "gpu1", time.time(), in_jobs=False)


async def sample(run, with_code=False):
    slots = asyncio.Semaphore(4)
    found = await sampling.sample_ranks(run, slots, repeatedly=True, with_code=with_code)
    return {each.rank: each for each in found}


async def test_stopped_dead_and_blocked_ranks_are_found_without_py_spy(run):
    found = await sample(run)
    states = {rank: each.state for rank, each in found.items()}
    assert states == {4: None, 5: "stopped", 6: "dead", 7: "io"}
    assert "Install py-spy" in found[4].unread
    assert sampling.world_size(run) == 8


@pytest.mark.parametrize(
    ("scope", "fix"), [("0", "SYS_PTRACE."), ("1", "ptrace_scope from 1 to 0"), ("3", "even root")]
)
async def test_a_refusal_to_trace_says_what_would_allow_it(run, tmp_path, monkeypatch, scope, fix):
    install_script(tmp_path, "py-spy", "echo Permission Denied >&2; exit 1")
    (tmp_path / "scope").write_text(f"{scope}\n")
    monkeypatch.setattr(stacks, "_PTRACE_SCOPE", tmp_path / "scope")
    assert fix in (await sample(run))[4].unread


async def test_code_is_masked_and_leaves_the_node_only_when_asked_for(run, tmp_path):
    token = "hf_" + "aB3dE6gH9j" * 3 + "kLmN"
    frames = [{"name": "fetch", "filename": f"/home/ana/{token}.py", "line": 7}]
    threads = json.dumps([{"thread_name": "MainThread", "frames": frames}])
    install_script(tmp_path, "py-spy", f"[ \"$2\" = --nonblocking ] && echo '{threads}'")
    public, private = (await sample(run))[4], (await sample(run, with_code=True))[4]
    assert len(public.places) == 4 and "fetch" not in public.model_dump_json()
    assert private.stack.startswith("fetch (") and token not in private.stack


async def test_only_a_dump_that_this_run_could_have_written_is_reported(run, tmp_path):
    folder = tmp_path / ".cache/torch"
    folder.mkdir(parents=True)
    numbers = sampling.rank_numbers(run)
    (folder / "comm_lib_trace_rank_0").touch()  # not one of its ranks
    (folder / "comm_lib_trace_rank_6").touch()
    os.utime(folder / "comm_lib_trace_rank_6", (run.started - 60,) * 2)
    assert find_dumps(run, numbers) is None
    os.utime(folder / "comm_lib_trace_rank_6", (run.started + 60,) * 2)
    assert find_dumps(run, numbers) == f"{folder}/comm_lib_trace_rank_*"


TORCH = "/env/lib/python3.11/site-packages/torch"
STEP = [Frame("main", "/home/ana/train.py", 60), Frame("<module>", "/home/ana/train.py", 68)]


def test_a_place_ignores_polling_the_folder_and_how_the_rank_was_started():
    def in_loader(line, *outer):
        poll = Frame("wait", "/usr/lib/python3.11/threading.py", line)
        return [poll, Frame("_get_data", f"{TORCH}/utils/data/dataloader.py", line), *outer]

    spawned = [Frame("main", "/scratch/train.py", 60), Frame("<module>", "<string>", 1)]
    assert waiting_for(in_loader(1, *STEP)) == "loader"
    assert place(in_loader(1, *STEP)) == place(in_loader(2, *spawned))
    assert place(in_loader(1, *STEP)) != place(in_loader(1, STEP[0]._replace(line=61)))


def test_ranks_differ_inside_an_installed_trainer():
    def in_trainer(line):
        trainer = Frame("loop", "/env/lib/python3.11/site-packages/transformers/trainer.py", line)
        return [Frame("barrier", f"{TORCH}/distributed/distributed_c10d.py", 9), trainer, *STEP]

    assert waiting_for(in_trainer(1)) == "collective"
    assert place(in_trainer(1)) != place(in_trainer(2))


def test_the_users_code_below_a_wrapper_of_torch_is_not_a_collective():
    wrapped = [Frame("forward", "/home/ana/model.py", 3)]
    wrapped += [Frame("forward", f"{TORCH}/nn/parallel/distributed.py", 9), *STEP]
    assert waiting_for(wrapped) is None
