"""A read that fails costs only what it reads, and is reported while it keeps failing."""

import errno
import os
from dataclasses import replace

import pytest

from collectors.checkpoints.scan import CheckpointScanner
from collectors.events import Gpu, GpuProcess
from collectors.logs.reader import LogReader
from collectors.run_files.file_only import FileSource
from collectors.run_files.locate import ProcessSource
from collectors.run_files.watcher import RunWatcher
from collectors.runs.tracker import RunTracker
from tests.collectors.run_files.test_followed import Node


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def fail(*_, **__):
    raise ValueError("bad\udcff --token hunter2hunter2")


def steps_in(events):
    return [event.step for event in events if event.type == "progress"]


def blind_spots(node, run="a"):
    return " ".join(node.runs.live[run].described.blind_spots)


@pytest.fixture
def poison(monkeypatch):
    """Make the reader of logs raise on the word POISON."""
    feed = LogReader.feed
    monkeypatch.setattr(
        LogReader, "feed", lambda self, data: fail() if b"POISON" in data else feed(self, data)
    )


async def test_a_log_that_breaks_its_reader_costs_only_those_lines(node, poison):
    await node.start_job("a", "out.log", "err.log")
    for step in (1, 2, 3):
        node.write("err.log", "POISON")
        node.write("out.log", f"step {step} loss 0.5")
        assert steps_in(await node.poll()) == [step]
    assert "err.log cannot be read (ValueError: bad" in blind_spots(node)
    assert "hunter2" not in blind_spots(node)
    assert not node.runs.live["a"].progress_unread
    node.write("err.log", "RuntimeError: CUDA out of memory")
    assert "error" in [event.type for event in await node.poll()]
    assert "cannot be read" not in blind_spots(node)


async def test_one_bad_line_is_not_reported_and_the_next_is_read(node, poison):
    await node.start_job("a", "out.log")
    node.write("out.log", "POISON")
    await node.poll()
    await node.poll()
    assert "cannot be read" not in blind_spots(node)
    node.write("out.log", "step 2 loss 0.5")
    assert steps_in(await node.poll()) == [2]


async def test_a_stale_log_hides_progress_and_loses_no_line(node, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    await node.start_job("a", "out.log")
    node.write("out.log", "step 1 loss 0.5")
    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", stale)
        await node.poll()
        await node.poll()
    assert "Stale file handle" in blind_spots(node)
    assert node.runs.live["a"].progress_unread
    assert steps_in(await node.poll()) == [1]
    assert "Stale" not in blind_spots(node) and not node.runs.live["a"].progress_unread


@pytest.mark.parametrize(("kind", "method"), [(CheckpointScanner, "scan"), (FileSource, "clues")])
async def test_the_log_is_read_to_its_end_while_another_part_fails(node, monkeypatch, kind, method):
    await node.start_job("a", "out.log")
    monkeypatch.setattr(kind, method, fail)
    for step in (1, 2):
        node.write("out.log", f"step {step}/3 loss 0.5")
        assert steps_in(await node.poll()) == [step]
    assert "(ValueError: bad" in blind_spots(node)
    node.write("out.log", "step 3/3 loss 0.5")
    assert (await node.end("a")).outcome == "finished"


async def test_a_read_that_fails_as_a_whole_is_reported_until_it_works(node, monkeypatch):
    await node.start_job("a", "out.log")
    with monkeypatch.context() as patch:
        patch.setattr(RunWatcher, "poll", fail)
        for _ in range(3):
            await node.poll()
    assert "Its files cannot be read (ValueError" in blind_spots(node)
    await node.poll()
    await node.poll()
    assert "ValueError" not in blind_spots(node)


async def test_one_failed_search_leaves_the_others(node, children, monkeypatch):
    process = children.start(["sleep", "600"], log=node.folder / "out.log", cwd=node.folder)
    gpus = [Gpu(index=0, processes=[GpuProcess(pid=process.pid)])]
    (run,) = RunTracker("gpu1", in_jobs=False).update(gpus, node.now).runs.values()
    node.sources[run.id] = ProcessSource(run)
    monkeypatch.setattr("collectors.run_files.locate.event_files", fail)
    await node.poll()
    node.write("out.log", "step 1 loss 0.5")
    assert steps_in(await node.poll()) == [1]
    assert "The search for its files fails (ValueError" in blind_spots(node, run.id)


async def test_a_run_that_cannot_be_described_leaves_the_others(node):
    await node.start_job("a", "out.log")
    node.sources = {"bad": replace(node.sources["a"], id="bad", started=-1), **node.sources}
    node.write("out.log", "step 1 loss 0.5")
    assert steps_in(await node.poll()) == [1]
    assert node.runs.live["bad"].failure_cause.startswith("ValidationError")


async def test_another_nodes_folder_is_recognised_although_its_name_is_not_utf8(node):
    folder = node.folder / os.fsdecode(b"caf\xe9")
    (folder / "other").mkdir(parents=True)
    node.start("a", output_dir=folder)
    await node.poll()
    await node.runs.read(node.runs.live["a"], [node.folder / "caf\ufffd/other"])
    assert node.runs.live["a"].view.foreign_dirs == (folder / "other",)
