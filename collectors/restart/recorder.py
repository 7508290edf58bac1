"""Keeps a record of every local run, from which it can be restarted for a day after it ends."""

import asyncio
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from collectors.common.units import DAY, MINUTE
from collectors.gpus.boot import boot_id
from collectors.host.failures import Failures
from collectors.host.lanes import Lane, in_thread
from collectors.host.processes import ProcessId, live_stat
from collectors.restart.launch import has_other_parts, read_launch
from collectors.restart.records import Attempt, Launch, Progress, RecordStore, RunRecord
from collectors.restart.starter import starter_pid
from collectors.run_files.followed import FollowedRun, FollowedRuns
from collectors.run_files.view import RunFiles
from collectors.runs.local import LocalRun

_KEEP_S = DAY
_REWRITE_INTERVAL_S = MINUTE  # for a run whose files are as they were
_MIN_WRITE_GAP_S = 5.0  # for a run that has only saved again
# A run that saves and exits when it is told to stop may look as if it had finished.
_STOPPING_S = 10 * MINUTE
_START_SLACK_S = 0.1  # the kernel rounds a process's start down to a clock tick
_MAX_ENDED_PER_USER = 200
_MAX_OWN_SAVES = 32
_WRITE = "A run's record cannot be stored, so it cannot be restarted"


@dataclass
class _Live:
    """What the recorder holds in memory for a run that is being followed."""

    followed: FollowedRun
    found_at: float
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    task: asyncio.Task[None] | None = None
    image: object = None  # that of the topmost process when its launch was stored
    files: RunFiles | None = None  # the run's files when its record was stored
    stored_at: float = -math.inf
    seen_at: float = 0
    stop_asked_at: float = 0
    first_epoch: float | None = None
    first_loss: float | None = None
    step: int | None = None
    stepped_at: float | None = None
    timed_steps: int = 0
    timed_s: float = 0


class Recorder:
    """Holds the records of this node's runs and restarts, and keeps them on disk."""

    def __init__(self, store: RecordStore, runs: FollowedRuns) -> None:
        self.records: dict[str, RunRecord] = {}
        self.attempts: dict[str, Attempt] = {}  # by the id of the run that was restarted
        self.boot = boot_id()
        self._store, self._runs = store, runs
        self._live: dict[str, _Live] = {}
        self._disk = Lane()
        self._failures = Failures("Restarts")
        self._loaded = False

    async def load(self) -> None:
        """Read the stored records, unless that has been done."""
        if not self._loaded:
            stored = await self._disk.run(lambda: list(self._store.load()))
            for record, attempt in () if self._loaded else stored:
                self.records[record.run] = record
                if attempt:
                    self.attempts[record.run] = attempt
            self._loaded = True

    def note_sample(self) -> None:
        """Note each live run's progress, and begin to store what is due. This never blocks."""
        now = time.time()
        for key, followed in self._runs.live.items():
            if followed.ended or (run := followed.local) is None:
                continue
            live = self._live.get(key)
            if live is None or live.followed is not followed:
                if not run.owner.can_impersonate:
                    continue
                live = self._live[key] = _Live(followed, now)
            _note_progress(live, now)
            if _is_due(live, run, now) and (live.task is None or live.task.done()):
                live.task = asyncio.create_task(self._try_refresh(key))
        for key in self._live.keys() - self._runs.live.keys():
            if (task := self._live[key].task) is None or task.done():
                self._live[key].task = asyncio.create_task(self._try_refresh(key))

    def note_stop(self, run: str) -> None:
        """Note that the run is being stopped, so that a clean exit does not delete its record."""
        if live := self._live.get(run):
            live.stop_asked_at = time.time()

    async def refresh(self, run: str) -> None:
        """Bring one run's record up to date, on disk too. Raises OSError."""
        await self.load()
        if live := self._live.get(run):
            async with live.lock:
                if self._live.get(run) is live:
                    await self._refresh(run, live)
        elif (record := self.records.get(run)) and record.ended_at is None:
            await self._note_if_missed(record)

    async def launch_of(self, run: str) -> Launch | None:
        return await self._disk.run(partial(self._store.read, run, Launch))

    async def put_attempt(self, run: str, attempt: Attempt) -> None:
        """Store an attempt. Raises OSError, after which it is still held in memory."""
        self.attempts[run] = attempt
        await self._disk.run(partial(self._store.write, run, attempt))

    def living(self, record: RunRecord) -> list[ProcessId]:
        """Return the run's topmost process and its ranks, as far as they are alive."""
        return list(filter(live_stat, record.processes)) if record.boot == self.boot else []

    async def sweep(self) -> None:
        """Delete the records that have expired."""
        now = time.time()
        await self.load()
        by_user: dict[int, list[RunRecord]] = defaultdict(list)
        for record in sorted(self.records.values(), key=lambda each: -each.seen_at):
            if record.run not in self._live and not self.living(record):
                by_user[record.owner.uid].append(record)
        for ended in by_user.values():
            for index, record in enumerate(ended):
                attempt = self.attempts.get(record.run)
                used_at = max(record.seen_at, attempt.at if attempt else 0)
                if now - used_at > _KEEP_S or (index >= _MAX_ENDED_PER_USER and not attempt):
                    await self._delete(record.run)
                elif record.ended_at is None:
                    with self._failures.attempt(_WRITE):
                        await self._note_if_missed(record)

    def close(self) -> None:
        for live in self._live.values():
            if live.task:
                live.task.cancel()

    async def _try_refresh(self, run: str) -> None:
        with self._failures.attempt(_WRITE):
            await self.refresh(run)

    async def _refresh(self, key: str, live: _Live) -> None:
        followed, run = live.followed, live.followed.local
        assert run is not None
        has_ended = key not in self._runs.live
        before = self.records.get(key)
        record = _updated(before or self._new_record(run, live), run, live)
        live.stored_at, live.files = time.time(), followed.view
        if has_ended:
            del self._live[key]
            was_stopped = time.time() - record.stop_asked_at < _STOPPING_S
            if followed.outcome == "finished" and not was_stopped and key not in self.attempts:
                await self._delete(key)
                return
            record = record.model_copy(update={"ended_at": time.time()})
        self.records[key] = record
        await self._disk.run(partial(self._store.write, key, record))
        if live.image != run.root.image and not followed.ended:
            live.image = run.root.image if await self._store_launch(run) else None

    async def _store_launch(self, run: LocalRun) -> bool:
        """Return whether it is stored. It cannot be read while the process exits or executes."""
        # What an earlier collector read is better: the run may since have changed its title.
        stored = await self.launch_of(run.id)
        if stored and stored.image == repr(run.root.image):
            return True
        pid = await in_thread(starter_pid)
        if launch := await in_thread(partial(read_launch, run, pid), run.owner):
            await self._disk.run(partial(self._store.write, run.id, launch))
        return launch is not None

    def _new_record(self, run: LocalRun, live: _Live) -> RunRecord:
        """Begin a run's record. A restarted run takes over the checkpoints of the one before."""
        record = RunRecord(
            run=run.id,
            owner=run.owner,
            boot=self.boot,
            processes=[],
            job=run.job.job if run.job else None,
            restart=run.restart,
            since=time.time() - run.root.age_s,
            seen_at=live.seen_at,
        )
        for key, attempt in sorted(self.attempts.items(), key=lambda pair: -pair[1].at):
            earlier = self.records[key]
            if is_attempt_of(run, earlier, attempt):
                names = ("since", "output_dirs", "foreign_dirs", "own_saves")
                return record.model_copy(update={name: getattr(earlier, name) for name in names})
        return record

    async def _note_if_missed(self, record: RunRecord) -> None:
        """Note the end of a run that ended while no collector followed it."""
        if self.living(record):
            return
        others = (each for each in self.records.values() if each.run != record.run)
        is_alone = all({*each.output_dirs}.isdisjoint(record.output_dirs) for each in others)
        record = record.model_copy(update={"ended_at": time.time(), "missed_end": is_alone})
        self.records[record.run] = record
        await self._disk.run(partial(self._store.write, record.run, record))

    async def _delete(self, run: str) -> None:
        self.records.pop(run, None)
        self.attempts.pop(run, None)
        await self._disk.run(partial(self._store.delete, run))


def is_attempt_of(run: LocalRun, earlier: RunRecord, attempt: Attempt) -> bool:
    """Whether a live run is what a restart of the `earlier` one has started."""
    if run.id == earlier.run or run.owner.uid != earlier.owner.uid:
        return False
    if earlier.job is None:
        return run.restart == attempt.restart
    began_after = time.time() - run.root.age_s >= attempt.at - _START_SLACK_S
    return run.job is not None and run.job.job == earlier.job and began_after


def _is_due(live: _Live, run: LocalRun, now: float) -> bool:
    since_s, files, before = abs(now - live.stored_at), live.followed.view, live.files
    if since_s >= _REWRITE_INTERVAL_S or (live.image is not None and live.image != run.root.image):
        return True
    if files is before:
        return False
    return since_s >= _MIN_WRITE_GAP_S or before is None or files.output_dirs != before.output_dirs


def _note_progress(live: _Live, now: float) -> None:
    """Note the first epoch and loss, and time the steps."""
    live.seen_at, reading = now, live.followed.watcher.reading
    if live.first_epoch is None:
        live.first_epoch = reading.epoch
    if live.first_loss is None:
        live.first_loss = reading.loss
    if reading.step == live.step:
        return
    if live.step and reading.step and reading.step > live.step:
        if live.stepped_at is not None:
            live.timed_steps += reading.step - live.step
            live.timed_s += now - live.stepped_at
        live.stepped_at = now
    else:
        live.stepped_at = None
    live.step = reading.step


def _updated(record: RunRecord, run: LocalRun, live: _Live) -> RunRecord:
    """Return the record with what the run's watcher knows now. Folders are never forgotten."""
    files, reading = live.followed.view, live.followed.watcher.reading
    progress = record.progress
    if reading.shows_progress:
        progress = Progress(
            step=reading.step,
            total_steps=reading.total_steps,
            within_epoch=reading.within_epoch,
            epoch=reading.epoch,
            first_epoch=_earliest(progress.first_epoch, live.first_epoch),
            loss=reading.loss,
            first_loss=_earliest(progress.first_loss, live.first_loss),
            step_s=live.timed_s / live.timed_steps if live.timed_steps else progress.step_s,
        )
    logs = (name for key, name in files.logs.items() if key not in files.guessed_logs)
    fields = {
        "owner": run.owner,
        "processes": list(run.processes) if run.ranks else record.processes or [run.root.id],
        "has_other_parts": has_other_parts(run) if run.ranks else record.has_other_parts,
        "seen_at": live.seen_at,
        "ended_at": None,
        "stop_asked_at": max(record.stop_asked_at, live.stop_asked_at),
        "output_dirs": _merged(record.output_dirs, files.output_dirs),
        "foreign_dirs": _merged(record.foreign_dirs, files.foreign_dirs),
        "own_saves": _own_saves(record, live),
        "logs": [name for name in logs if name.startswith("/") and "tfevents" not in name],
        "progress": progress,
    }
    return record.model_copy(update=fields)


def _own_saves(record: RunRecord, live: _Live) -> list[str] | None:
    found = live.followed.view.own_saves
    if found is None:
        if record.own_saves is None or not (record.own_saves or record.output_dirs):
            return None
        # The folder was shared, which a new watcher cannot know once the other run has ended.
        checkpoints = live.followed.watcher.checkpoints
        found = tuple(each.path for each in checkpoints if each.written >= live.found_at)
    return _merged(record.own_saves or [], found)[-_MAX_OWN_SAVES:]


def _earliest(stored: float | None, seen: float | None) -> float | None:
    return seen if stored is None else stored


def _merged(known: list[str], found: tuple[object, ...]) -> list[str]:
    return list(dict.fromkeys([*known, *map(str, found)]))
