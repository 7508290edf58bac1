"""Following runs' files poll by poll, on a supplied clock."""

import asyncio
import subprocess
import time
from dataclasses import replace

import pytest

from collectors.events import Gpu, GpuProcess, Job
from collectors.host.processes import read_process
from collectors.runs.afar import FileSubject, Hints
from collectors.runs.followed import FollowedRuns
from collectors.runs.locate import ProcessSubject
from collectors.runs.tracker import RunTracker
from tests.support.processes import NOBODY, needs_root, until


class Node:
    def __init__(self, folder):
        self.folder, self.now, self.subjects, self._events = folder, time.time(), {}, []
        self.runs = FollowedRuns("gpu1", (), self._take, lambda: self.now)

    async def _take(self, events):
        self._events += events

    def start(self, name, **hints):
        self.subjects[name] = FileSubject(name, self.now - 1, hints=Hints(**hints))

    def write(self, name, text):
        with (self.folder / name).open("a") as file:
            print(text, file=file)

    async def poll(self, after_s=10):
        self.now += after_s
        self._events = [*self.runs.update(self.subjects)]
        self.runs.start_reads()
        await asyncio.gather(*(each.reading for each in self.runs.live.values()))
        return self._events

    async def descriptions(self, after_s=10):
        return [event for event in await self.poll(after_s) if event.type == "run"]


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


async def test_a_run_is_described_when_it_changes_and_each_minute(node):
    node.start("a", log=node.folder / "a.log")
    await node.poll()
    assert await node.descriptions() == []
    node.write("a.log", "step 1 loss 2.0")
    assert (await node.descriptions())[-1].logs == [str(node.folder / "a.log")]
    node.write("a.log", "step 2 loss 1.9")
    assert await node.descriptions() == []
    run = node.subjects["a"]
    node.subjects["a"] = replace(run, hints=replace(run.hints, name="renamed"))
    assert [event.name for event in await node.descriptions()] == ["renamed"]
    assert [len(await node.descriptions()) for _ in range(12)] == [0, 0, 0, 0, 0, 1] * 2


@pytest.mark.parametrize(("polls_before", "most_polls"), [(1, 1), (3, 3), (500, 6)])
async def test_a_log_that_appears_during_training_is_found(node, polls_before, most_polls):
    node.write("train.log", "step 1 loss 2.0")
    node.start("a", output_dir=node.folder)
    for _ in range(polls_before):
        await node.poll()
    node.write("eval.log", "step 1 loss 2.0")
    for _ in range(most_polls):
        await node.poll()
    assert len(node.runs.live["a"].view.logs) == 2


async def test_files_made_with_the_first_step_are_found_with_it(node):
    node.write("train.log", "Loading the data")
    node.start("a", output_dir=node.folder)
    for _ in range(100):
        await node.poll()
    node.write("train.log", "step 1 loss 2.0")
    node.write("metrics.csv", "step,loss\n1,2.0")
    await node.poll(after_s=0)
    assert len(node.runs.live["a"].view.logs) == 2


async def test_once_a_second_run_writes_to_a_log_its_steps_are_neithers(node):
    node.write("train.log", "step 1 loss 2.0")
    node.start("a", log=node.folder / "train.log")
    for _ in range(3):
        await node.poll()
    node.start("b", log=node.folder / "train.log")
    for _ in range(2):
        await node.poll()
    node.write("train.log", "step 2 loss 1.9")
    assert [event for event in await node.poll() if event.type == "progress"] == []
    assert all("Other runs write" in each.view.blind_spots[0] for each in node.runs.live.values())


@pytest.mark.parametrize(
    ("afterwards", "outcome"), [("", "failed"), ("\rstep 3 loss 1.8", "unknown")]
)
async def test_only_new_progress_clears_an_error_in_another_log(node, afterwards, outcome):
    out, err = node.folder / "job.out", node.folder / "job.err"
    out.write_text("step 1 loss 2.0")
    err.touch()
    job = Job(id="7", user="ana", state="running", logs=[str(out), str(err)])
    node.subjects["a"] = FileSubject("a", node.now - 1, job)
    await node.poll()
    out.write_text("step 1 loss 2.0\rstep 2 loss 1.9")  # its last number counts only at the end
    node.write("job.err", "torch.OutOfMemoryError: CUDA out of memory.")
    await node.poll()
    out.write_text(f"step 1 loss 2.0\rstep 2 loss 1.9{afterwards}")
    del node.subjects["a"]
    assert (await node.poll())[-1].outcome == outcome


@needs_root
async def test_a_run_that_gives_up_root_is_read_with_its_new_rights(node, children):
    async def look():
        gpu = Gpu(index=0, uuid="GPU-0", processes=[GpuProcess(pid=child.pid, mem_mib=9000)])
        runs = tracker.count([gpu], node.now).runs
        node.subjects = {key: ProcessSubject(run) for key, run in runs.items()}
        await node.poll(after_s=60)
        (followed,) = node.runs.live.values()
        return followed.subject.owner.uid, await followed.lane.run(followed.watcher.tail)

    as_nobody = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups sleep 600"
    child = children.start(
        f"read go; exec {as_nobody}",
        env={"GPUWARD_LOG": str(node.folder / "private.log")},
        stdin=subprocess.PIPE,
    )
    tracker = RunTracker("gpu1", in_jobs=False)
    node.write("private.log", "for root alone")
    (node.folder / "private.log").chmod(0o600)
    assert await look() == (0, ["for root alone"])
    child.stdin.close()
    await until(lambda: read_process(child.pid).comm == "sleep")
    assert await look() == (NOBODY, [])


async def test_a_nested_runs_final_metrics_do_not_finish_a_run_that_failed(node):
    (node.folder / "b").mkdir()
    node.write("a.log", "step 1 loss 2.0")
    node.start("a", log=node.folder / "a.log", output_dir=node.folder)
    node.start("b", output_dir=node.folder / "b")
    for _ in range(2):
        await node.poll()
    node.write("b/final_metrics.json", '{"accuracy": 0.9}')
    node.write("a.log", "torch.OutOfMemoryError: CUDA out of memory.")
    del node.subjects["a"]
    (ending,) = (event for event in await node.poll() if event.type == "run_ended")
    assert (ending.outcome, ending.metrics) == ("failed", {})
