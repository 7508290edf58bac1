"""Real process trees, counted into runs. A cancel kills the root's tree and signals the ranks."""

import os
import pty
import signal
import sys
import time

import pytest

from collectors.events import Gpu, GpuProcess
from collectors.host.processes import descendants, read_process, read_stat
from collectors.runs import commands
from collectors.runs.tracker import RunTracker
from tests.support.processes import needs_module, needs_root, until

# Every script has this text. It runs the statements in the variable DO, then says who it is.
SCRIPT = """
import os, signal, sys, time

def stay(label):
    os.symlink(str(os.getpid()), label + ".pid")
    time.sleep(600)
    os._exit(0)

def become(label, command, do="", **variables):
    variables = {name: str(value) for name, value in variables.items()}
    os.execvpe("sh", ["sh", "-c", command], {**os.environ, "LABEL": label, "DO": do, **variables})

def start(label, command="train.py", do="", shell="exec $PY %s", **variables):
    os.fork() or become(label, shell % command, do, **variables)

def ranks(command="train.py", **more):
    for n in range(2):
        start(f"r{n}", command, RANK=n, LOCAL_RANK=n, **more)

def spawn(method):
    import multiprocessing
    for n in range(2):
        multiprocessing.get_context(method).Process(target=stay, args=(f"r{n}",)).start()

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)

if __name__ == "__main__":
    exec(os.environ["DO"])
    stay(os.environ["LABEL"])
"""
WORLD = "WORLD_SIZE=2, MASTER_ADDR='localhost', MASTER_PORT=29500"


class Node:
    def __init__(self, folder, children):
        self.folder, self._children = folder, children
        self.tracker = RunTracker("gpu1", in_jobs=False)
        for name in ("train.py", "eval.py"):
            (folder / name).write_text(SCRIPT)

    def start(self, command, do="", label="top", env=None, **options):
        if not (script := self.folder / command.split()[0]).exists():
            script.write_text(SCRIPT)
        return self.shell(
            f"exec $PY {command}", {"DO": do, "LABEL": label} | (env or {}), **options
        )

    def shell(self, line, env=None, **options):
        env = {"PY": f"{sys.executable} -S", "DO": ""} | (env or {})
        return self._children.start(line, env=env, cwd=self.folder, **options)

    async def pid(self, label):
        link = self.folder / f"{label}.pid"
        await until(link.is_symlink, 60, what=lambda: f"{label} did not start")
        return int(link.readlink().name)

    async def count(self, *labels, **memory_mib):
        held = dict.fromkeys(labels, 20_000) | memory_mib
        return self.list([GpuProcess(pid=await self.pid(k), mem_mib=v) for k, v in held.items()])

    def list(self, processes):
        return self.tracker.update([Gpu(index=0, processes=processes)], time.time())

    def shape(self, snapshot):
        """Each run's root and ranks, by label."""
        names = {int(link.readlink().name): link.stem for link in self.folder.glob("*.pid")}
        return {
            names.get(run.root.pid, run.root.comm): [names.get(each.pid) for each in run.ranks]
            for run in snapshot.runs.values()
        }

    async def kill(self, label):
        os.kill(pid := await self.pid(label), signal.SIGKILL)
        await until(lambda: read_process(pid) is None)


@pytest.fixture
def node(tmp_path, children):
    return Node(tmp_path, children)


def only(snapshot):
    [run] = snapshot.runs.values()
    return run


def trainings(snapshot):
    """The roots' pids, joined as the bot joins parts."""
    joined = {}
    for run in snapshot.runs.values():
        joined.setdefault(run.group or run.id, set()).add(run.root.pid)
    return sorted(map(sorted, joined.values()))


@pytest.mark.parametrize(
    ("command", "do"),
    [
        *[(name, "ranks()") for name in ("torchrun", "accelerate", "deepspeed", "mpirun.openmpi")],
        ("mpirun", "[start(f'r{n}', OMPI_COMM_WORLD_RANK=n) for n in range(2)]"),
        ("torchrun", "ranks(shell='$PY %s; :')"),
        ("torchrun", "ranks(shell='timeout 600 $PY %s; :')"),
        ("torchrun", "ranks('eval.py', do='start(os.environ[\"LABEL\"]); time.sleep(600)')"),
    ],
)
async def test_ranks_under_a_launcher_are_one_run_even_before_all_are_on_gpus(node, command, do):
    node.start(command, do)
    for label in ("top", "r0"):
        await node.pid(label)
    assert node.shape(await node.count("r1")) == {"top": ["r0", "r1"]}
    snapshot = await node.count("r0", "r1", top=400)
    assert (node.shape(snapshot), only(snapshot).name) == ({"top": ["r0", "r1"]}, "train")
    assert {each.run for each in snapshot.gpus[0].processes} == {only(snapshot).id}


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
async def test_a_spawning_parent_is_the_root_and_no_rank(node, method):
    node.start("ds.py --run_name bert", f"spawn({method!r})")
    await node.pid("top")
    for held in ({}, {"top": 500}, {"top": 500, "r0": 900, "r1": 900}, {"top": 500, "r1": 400}):
        snapshot = await node.count("r0", "r1", **held)
        assert (node.shape(snapshot), only(snapshot).name) == ({"top": ["r0", "r1"]}, "bert")


async def test_whoever_adopts_orphaned_ranks_is_not_their_root(node):
    adopt = "import ctypes; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)"  # as `systemd --user` does
    node.start("supervisor", f"{adopt}; start('parent', do='spawn(\"spawn\")')")
    await node.kill("parent")
    snapshot = await node.count("r0", "r1")
    assert node.shape(snapshot) == {"r0": ["r0"], "r1": ["r1"]}
    assert all(run.main == run.root for run in snapshot.runs.values())


@pytest.mark.parametrize("inherited", [{}, {"RANK": "0"}])
@pytest.mark.parametrize("first", ["top", "r1"])
async def test_a_script_that_runs_itself_again_is_rank_zero(node, inherited, first):
    again = "start('r1', '-u $PWD/train.py --lr 1 hydra.run.dir=x', LOCAL_RANK=1, WORLD_SIZE=2)"
    node.start("train.py --lr 1", again, env=inherited)
    for label in ("top", "r1"):
        await node.pid(label)
    assert node.shape(await node.count(first)) == {"top": ["top", "r1"]}
    assert node.shape(await node.count("top", "r1")) == {"top": ["top", "r1"]}


async def test_a_script_that_starts_rank_zero_too_is_no_rank(node):
    node.start("train.py", "ranks()")
    assert node.shape(await node.count("r0", "r1", top=400)) == {"top": ["r0", "r1"]}


@pytest.mark.parametrize(
    "helper",
    [
        "os.fork() or stay('helper')",
        "start('helper', 'eval.py')",
        "start('helper', 'eval.py', shell='$PY %s; :')",
    ],
)
async def test_a_ranks_helper_is_no_rank_even_when_a_query_fails(node, helper):
    node.start("train.py", helper, env={"RANK": "1", "WORLD_SIZE": "2", "MASTER_PORT": "1"})
    assert node.shape(await node.count("top", "helper")) == {"top": ["top"]}
    assert node.shape(node.list(None)) == {"top": ["top"]}


async def test_a_failed_query_ends_no_run_and_changes_no_rank(node):
    node.start("train.py", "os.fork() or stay('r0')")
    assert node.shape(await node.count("r0", top=400)) == {"top": ["r0"]}
    for snapshot in (node.list(None), node.tracker.update(None, time.time()), node.list([])):
        assert node.shape(snapshot) == {"top": ["r0"]}


@pytest.mark.parametrize(
    "do",
    [
        f"ranks({WORLD})",
        "ranks()",
        "ranks('train.py --log $RANK.log')",
        "ranks(shell='$PY %s; :')",
        "[start(f'r{n}', f'train.py --local_rank={n}', LOCAL_RANK=n) for n in range(2)]",
    ],
)
async def test_ranks_started_by_hand_are_joined_and_their_parent_is_spared(node, do):
    node.start("launch.py", do)
    snapshot = await node.count("r0", "r1", top=400)
    assert node.shape(snapshot) == {"top": ["top"], "r0": ["r0"], "r1": ["r1"]}
    pids = [await node.pid(label) for label in ("top", "r0", "r1")]
    assert trainings(snapshot) == sorted([pids[:1], sorted(pids[1:])])


@pytest.mark.parametrize(
    ("command", "variables"),
    [
        *[(name, "") for name in ("sweep.py", "train.py", "ipykernel_launcher", "tmux", "ds.py")],
        *[(name, "") for name in ("jupyter-lab", "wandb agent", "raylet", "containerd-shim")],
        *[("sweep.py", each) for each in ("RANK=0", "LOCAL_RANK=n", "RANK=n, WORLD_SIZE=1", WORLD)],
        ("train.py", "LOCAL_RANK=n"),
        ("sweep.py", "RANK=0, WORLD_SIZE=2, MASTER_PORT=29500 + n"),
    ],
)
async def test_independent_trainings_are_separate_runs(node, command, variables):
    node.start(command, f"[start(f'r{{n}}', f'train.py --lr {{n}}', {variables}) for n in (0, 1)]")
    snapshot = await node.count("top", "r0", "r1")
    assert node.shape(snapshot) == {"top": ["top"], "r0": ["r0"], "r1": ["r1"]}
    assert len(trainings(snapshot)) == 3


@pytest.mark.parametrize("inherited", [{}, {"RANK": "0"}])
async def test_one_shell_starts_separate_runs(node, inherited):
    node.shell("LABEL=a $PY train.py & LABEL=b $PY train.py & wait", inherited)
    snapshot = await node.count("a", "b")
    assert (node.shape(snapshot), len(trainings(snapshot))) == ({"a": ["a"], "b": ["b"]}, 2)


async def test_a_notebook_with_inherited_rank_variables_is_not_its_trainings_root(node):
    node.start("ipykernel_launcher", "start('r0')", env={"RANK": "0", "WORLD_SIZE": "2"})
    snapshot = await node.count("top", "r0")
    assert (node.shape(snapshot), len(trainings(snapshot))) == ({"top": ["top"], "r0": ["r0"]}, 2)


async def test_a_sweep_agents_forks_are_separate_runs(node):
    node.start("wandb agent", "spawn('fork')")
    assert node.shape(await node.count("r0", "r1")) == {"r0": ["r0"], "r1": ["r1"]}


async def test_launchers_on_two_nodes_are_joined_by_their_rendezvous(node):
    world = "WORLD_SIZE=2, LOCAL_WORLD_SIZE=1, MASTER_ADDR='gpu1', MASTER_PORT=1"
    for n in range(2):
        node.start("torchrun", f"start('r{n}', RANK={n}, {world})", f"top{n}")
    here = only(await node.count("r0"))
    node.tracker = RunTracker("gpu2", in_jobs=False)
    assert here.group == only(await node.count("r1")).group is not None


async def test_a_launcher_that_restarts_its_rank_stays_one_run(node):
    node.start("torchrun", "start('r0', RANK=0); wait_for('go'); start('again', RANK=0)")
    first = only(await node.count("r0"))
    await node.kill("r0")
    assert only(node.list([])).id == first.id
    (node.folder / "go").touch()
    second = only(await node.count("again"))
    assert (second.id, second.started) == (first.id, first.started)
    assert second.main.pid == await node.pid("again")
    await node.kill("top")
    assert only(node.list([])).id == first.id
    await node.kill("again")
    assert node.list([]).runs == {}


async def test_a_process_first_seen_before_its_exec_leaves_its_parents_run(node):
    early = "os.symlink(str(os.getpid()), 'early.pid'), wait_for('go')"
    node.start("sweep.py", f"os.fork() or ({early}, become('late', 'exec $PY train.py'))")
    await node.count("early")
    (node.folder / "go").touch()
    run = only(await node.count("late"))
    assert (run.root.pid, run.name) == (await node.pid("late"), "train")


async def test_a_run_is_described_anew_after_an_exec(node):
    line = "ln -s $$ early.pid; until [ -e go ]; do sleep 0.01; done; exec $PY train.py"
    node.shell(line, {"LABEL": "late"})
    before = only(await node.count("early"))
    (node.folder / "go").touch()
    after = only(await node.count("late"))
    assert (before.name, after.name, after.id) == ("bash", "train", before.id)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_collector_is_never_a_root(node):
    if not (fork := os.fork()):
        time.sleep(60)
        os._exit(0)
    try:
        assert only(node.list([GpuProcess(pid=os.getpid()), GpuProcess(pid=fork)])).root.pid == fork
    finally:
        os.kill(fork, signal.SIGKILL)
        os.waitpid(fork, 0)


async def test_zombies_vanished_pids_and_graphics_are_kept_but_are_no_runs(node):
    node.start("train.py", "start('zombie')")
    await node.kill("zombie")
    drawing = GpuProcess(pid=await node.pid("top"), graphics=True)
    snapshot = node.list([GpuProcess(pid=await node.pid("zombie")), GpuProcess(pid=2**23), drawing])
    assert snapshot.runs == {}
    seen = [(each.gone, each.user is None) for each in snapshot.gpus[0].processes]
    assert seen == [(True, True), (True, True), (False, False)]


@needs_root
async def test_a_uid_without_a_name_owns_its_run_and_not_its_launcher(node):
    node.start(
        "torchrun", "os.fork() or (os.setuid(765432), os.execl('/bin/sleep', 'sleep', '600'))"
    )
    top = await node.pid("top")
    [rank] = await until(lambda: [each for each in descendants(top) if each.comm == "sleep"])
    run = only(node.list([GpuProcess(pid=rank.id.pid)]))
    assert (run.user, run.root.id) == ("765432", rank.id)


@pytest.mark.parametrize(("stopped", "suspended"), [("r0", False), ("r0 r1", True), ("top", True)])
async def test_suspended_runs(node, stopped, suspended):
    node.start("torchrun", "ranks()")
    assert not (await node.count("r0", "r1")).activity[0].suspended
    for label in stopped.split():
        os.kill(pid := await node.pid(label), signal.SIGSTOP)
        await until(lambda pid=pid: read_stat(pid).suspended)
    assert (await node.count("r0", "r1")).activity[0].suspended is suspended


async def test_names_commands_and_tuning(node):
    tuned = {"GPUWARD_RUN_NAME": "mine", "GPUWARD_STALL_AFTER": "5m", "GPUWARD_QUIET": "1"}
    node.start("train.py --run_name given --hf_token=abc123", label="a", env=tuned)
    node.start("eval.py --run-name=$'caf\\xe9'", label="b", env={"GPUWARD_STALL_AFTER": "soon"})
    a, b = (await node.count("a", "b")).runs.values()
    assert (a.name, a.tuning.stall_after_s, a.tuning.quiet) == ("mine", 300, True)
    assert a.command.endswith("train.py --run_name given --hf_token=***")
    assert (b.name, b.tuning.stall_after_s, b.tuning.quiet) == ("caf?", None, False)


async def test_a_policy_is_read_as_typed_and_a_gate_that_is_upside_down_is_refused(node):
    typed = {"AUTO_CANCEL": "NaN-loss; stall,1", "KEEP_UNDER": "2m", "CANCEL_OVER": "50"}
    node.start("train.py", label="a", env={f"GPUWARD_{k}": v for k, v in typed.items()})
    (run,) = (await node.count("a")).runs.values()
    assert run.tuning.auto_cancel == ["nan_loss", "stall", "1"]
    assert (run.tuning.keep_under_s, run.tuning.cancel_over_s) == (None, None)
    assert "must not be above GPUWARD_CANCEL_OVER" in run.ignored_variable_messages[0]


@pytest.mark.parametrize(
    ("argv", "name"),
    [
        (["/my env/bin/python3.11", "-X", "dev", "-Wignore", "src/train.py", "-m", "x"], "train"),
        (["python", "-um", "torch.distributed.run"], "torch.distributed.run"),
        (["python", "-mlab.__main__"], "lab"),
        (["python", "-uc", "import x", "a.py"], "python"),
        (["tmux: server (/tmp/socket)"], "tmux:"),
        (["-bash"], "bash"),
    ],
)
def test_the_program_of_a_command(argv, name):
    assert commands.program(argv) == name


@pytest.mark.parametrize(
    ("command", "interactive"),
    [
        *[("$PY -m ipykernel_launcher", True), ("$PY ipython", True), ("$PY -ui train.py", True)],
        *[("$PY train.py", False), ("$PY ipython train.py", False), ("$PY < train.py", False)],
        ("-a ffmpeg $PY -i train.py", False),
    ],
)
async def test_notebooks_and_prompts_are_interactive(node, command, interactive):
    for name in ("ipykernel_launcher.py", "ipython"):
        (node.folder / name).write_text(SCRIPT)
    keyboard, terminal = pty.openpty()
    node.shell(f"exec {command}", {"LABEL": "top", "PYTHONHOME": sys.base_prefix}, stdin=terminal)
    assert only(await node.count("top")).interactive is interactive
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(
    ("options", "do", "effect"),
    [
        ("--enable_jit_checkpoint", "", "dies"),
        ("", "signal.signal(15, print)", "unknown"),
        ("", "signal.pthread_sigmask(signal.SIG_BLOCK, [15])", "unknown"),
        ("", "signal.signal(15, signal.SIG_IGN)", "saves_nothing"),
        ("--enable_jit_checkpoint --fp16", "signal.signal(15, print)", "saves"),
        ("--enable_jit_checkpoint False", "signal.signal(15, print)", "unknown"),
    ],
)
async def test_what_sigterm_would_do(node, options, do, effect):
    node.start(f"train.py {options}", do)
    assert only(await node.count("top")).on_sigterm == effect


LOADING = """
import os, time, torch

def mark(label):
    os.symlink(str(os.getpid()), f"{label}{os.environ['RANK']}.pid")

loader = torch.utils.data.DataLoader(range(9), num_workers=1, worker_init_fn=lambda _: mark("w"))
batches = iter(loader)
mark("r")
time.sleep(600)
"""


@pytest.mark.heavy
@needs_module("torch")
async def test_real_torchrun_with_loader_workers(node):
    (node.folder / "train.py").write_text(LOADING)
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    torchrun = f"{sys.executable} -m torch.distributed.run {rendezvous} --nproc-per-node 2"
    node.shell(f"ln -s $$ top.pid; exec {torchrun} train.py")
    snapshot = await node.count("w1", "w0", "r1", "r0")
    assert (node.shape(snapshot), only(snapshot).group) == ({"top": ["r0", "r1"]}, None)
