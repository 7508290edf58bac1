"""Following runs' files poll by poll, on a supplied clock."""

import asyncio
import subprocess
import time
from dataclasses import replace

import pytest

from collectors.events import Gpu, GpuProcess, Job
from collectors.host.processes import read_process
from collectors.run_files.file_only import FileSource, WatchOptions
from collectors.run_files.followed import FollowedRuns
from collectors.run_files.locate import ProcessSource
from collectors.runs.tracker import RunTracker
from tests.support.processes import NOBODY, needs_root, until


class Node:
    def __init__(self, folder):
        self.folder, self.now, self.sources, self._events = folder, time.time(), {}, []
        self.runs = FollowedRuns("gpu1", (), self._take, lambda: self.now)

    async def _take(self, events):
        self._events += events

    def start(self, name, **options):
        self.sources[name] = FileSource(name, self.now - 1, hints=WatchOptions(**options))

    async def start_job(self, name, *logs):
        for log in logs:
            (self.folder / log).touch()
        job = Job(id="7", user="ana", state="running", logs=[str(self.folder / x) for x in logs])
        self.sources[name] = FileSource(name, self.now - 1, job)
        await self.poll()

    async def end(self, name):
        del self.sources[name]
        return (await self.poll())[-1]

    def write(self, name, text):
        with (self.folder / name).open("a") as file:
            print(text, file=file)

    async def poll(self, after_s=10):
        self.now += after_s
        self._events = [*self.runs.update(self.sources)]
        self.runs.start_reads()
        await asyncio.gather(*(each.reading for each in self.runs.live.values()))
        return self._events

    async def descriptions(self, after_s=10):
        return [event for event in await self.poll(after_s) if event.type == "run"]


def steps(first, last):
    return "\n".join(f"step {step}/300 loss 0.5" for step in range(first, last + 1))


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
    run = node.sources["a"]
    node.sources["a"] = replace(run, hints=replace(run.hints, name="renamed"))
    assert [event.name for event in await node.descriptions()] == ["renamed"]
    assert [len(await node.descriptions()) for _ in range(12)] == [0, 0, 0, 0, 0, 1] * 2


@pytest.mark.parametrize(("polls_before", "max_polls"), [(1, 1), (3, 3), (500, 6)])
async def test_a_log_that_appears_during_training_is_found(node, polls_before, max_polls):
    node.write("train.log", "step 1 loss 2.0")
    node.start("a", output_dir=node.folder)
    for _ in range(polls_before):
        await node.poll()
    node.write("eval.log", "step 1 loss 2.0")
    for _ in range(max_polls):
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


async def test_a_last_number_that_counts_at_the_end_clears_no_error_in_another_log(node):
    out, err = node.folder / "job.out", node.folder / "job.err"
    out.write_text("step 1 loss 2.0")
    err.touch()
    job = Job(id="7", user="ana", state="running", logs=[str(out), str(err)])
    node.sources["a"] = FileSource("a", node.now - 1, job)
    await node.poll()
    out.write_text("step 1 loss 2.0\rstep 2 loss 1.9")  # its last number counts only at the end
    node.write("job.err", "torch.OutOfMemoryError: CUDA out of memory.")
    await node.poll()
    assert (await node.end("a")).outcome == "failed"


OOM = "Traceback (most recent call last):\nRuntimeError: CUDA out of memory."
CTRL_C = "Traceback (most recent call last):\nKeyboardInterrupt"


@pytest.mark.parametrize("error_log", ["job.out", "job.err"])
@pytest.mark.parametrize(
    ("error", "polls", "outcome"),
    [
        # In each poll, E is the error and S some steps. The run is gone at the last.
        pytest.param(OOM, "ES", "failed", id="all-at-once"),
        pytest.param(OOM, "S ES - -", "failed", id="slow-to-exit"),
        pytest.param(OOM, "S E - - - - - S", "failed", id="flushed-after-an-upload"),
        pytest.param(OOM, "E S S", "failed", id="flush-split-between-polls"),
        pytest.param(CTRL_C, "E S", "cancelled", id="interrupted"),
        pytest.param(OOM, "E S S S", "unknown", id="carried-on"),
        pytest.param(OOM, "E S - - - - -", "unknown", id="killed-much-later"),
        pytest.param(OOM, "E S S S E S", "unknown", id="survived-it-before"),
    ],
)
async def test_steps_that_land_as_a_run_exits_are_no_recovery(
    node, error_log, error, polls, outcome
):
    await node.start_job("a", "job.out", "job.err")
    *earlier, _ = polls = polls.split()
    for number, written in enumerate(polls):
        if "E" in written:
            node.write(error_log, error)
        if "S" in written:
            node.write("job.out", steps(10 * number + 1, 10 * number + 9))
        if number < len(earlier):
            await node.poll()
    ended = await node.end("a")
    assert ended.outcome == outcome
    assert (ended.error and ended.error.kind) == ("cuda_oom" if outcome == "failed" else None)


async def test_a_last_step_is_not_the_end_once_another_fold_is_announced(node):
    await node.start_job("a", "job.out")
    node.write("job.out", f"{steps(299, 300)}\nFold 2/5")
    assert (await node.end("a")).outcome == "unknown"


@pytest.mark.parametrize("line", ["step {}/300 loss 0.5", "step {} loss 0.5", "epoch {} loss 0.5"])
async def test_the_lead_passes_from_each_folds_log_to_the_next(node, line):
    node.start("a", output_dir=node.folder)
    for fold in range(1, 12):
        node.write(f"fold{fold}.log", "Loading")
        await node.poll(after_s=60)
        reported = []
        for number in (1, 2, 3, 4, 300):
            node.write(f"fold{fold}.log", line.format(number))
            (event,) = [x for x in await node.poll() if x.type in ("progress", "output")]
            reported.append(event.working if event.type == "output" else event.step or event.epoch)
        assert reported == ([1, 2] if fold == 1 else [True, True]) + [3, 4, 300]


@pytest.mark.parametrize("polls", [1, 5])
async def test_an_earlier_folds_log_does_not_make_a_killed_run_finished(node, polls):
    await node.start_job("a", "fold1.log", "fold2.log")
    node.write("fold1.log", "Epoch 9/9 loss 0.5\nTraining finished")
    await node.poll()
    for epoch in range(1, polls + 1):
        node.write("fold2.log", f"Epoch {epoch}/9 loss 0.5")
        await node.poll()
    assert (await node.end("a")).outcome == "unknown"


async def test_a_lagging_log_never_takes_the_lead(node):
    await node.start_job("a", "late.log", "live.log")
    reported = []
    for name, step in [
        *[("live", 100), ("late", 40), ("late", 80), ("live", 290), ("late", 280)],
        *[("live", 5), ("late", 290), ("live", 10), ("late", 5), ("live", 300), ("late", 290)],
    ]:
        node.write(f"{name}.log", steps(step, step))
        reported += [event.step for event in await node.poll() if event.type == "progress"]
    assert reported == [100, 290, 5, 10, 300]
    assert (await node.end("a")).outcome == "finished"


async def test_a_named_log_that_is_missing_is_named(node, children):
    child = children.start(["sleep", "600"], env={"GPUWARD_LOG": "nope.log"}, cwd=node.folder)
    await until(lambda: "GPUWARD_LOG" in read_process(child.pid).environ)
    gpu = Gpu(index=0, uuid="GPU-0", processes=[GpuProcess(pid=child.pid, mem_mib=9000)])
    (run,) = RunTracker("gpu1", in_jobs=False).update([gpu], node.now).runs.values()
    node.sources[run.id] = ProcessSource(run)
    assert "GPUWARD_LOG names `nope.log`" in (await node.descriptions())[-1].blind_spots[0]
    node.write("nope.log", "step 1 loss 2.0")
    assert "nope.log" not in str((await node.descriptions())[-1].blind_spots)


@needs_root
async def test_a_run_that_gives_up_root_is_read_with_its_new_rights(node, children):
    async def look():
        gpu = Gpu(index=0, uuid="GPU-0", processes=[GpuProcess(pid=child.pid, mem_mib=9000)])
        runs = tracker.update([gpu], node.now).runs
        node.sources = {key: ProcessSource(run) for key, run in runs.items()}
        await node.poll(after_s=60)
        (followed,) = node.runs.live.values()
        return followed.subject.owner.uid, await followed.lane.run(followed.watcher.tail)

    as_nobody = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups sleep 600"
    child = children.start(
        f"read go; exec {as_nobody}",
        env={"GPUWARD_LOG": str(node.folder / "private.log")},
        stdin=subprocess.PIPE,
    )
    await until(lambda: "GPUWARD_LOG" in read_process(child.pid).environ)  # empty during an exec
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
    del node.sources["a"]
    (ending,) = (event for event in await node.poll() if event.type == "run_ended")
    assert (ending.outcome, ending.metrics) == ("failed", {})
