"""Answers the requests of a restart on this node. Each is safe to repeat, also after a crash."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from collectors.config import CollectorSettings
from collectors.host.failures import Failures
from collectors.host.lanes import in_thread
from collectors.host.owners import user_name
from collectors.host.processes import ProcessId, live_stat
from collectors.requests import CheckResume, RefusedError, Relaunch, RestartPlan, StartAgain
from collectors.restart import hidden_folder, preparation, starter
from collectors.restart.planning import LocalPlan, make_plan
from collectors.restart.recorder import Recorder, is_attempt_of
from collectors.restart.records import Attempt, RecordStore, RunRecord
from collectors.restart.verdict import Finding
from collectors.restart.verifier import Verifier
from collectors.run_files.followed import FollowedRuns

log = logging.getLogger(__name__)

_LAST_READ_WAIT_S = 3.0
_STARTED_ALREADY = "it has already been started again"


class Restarter:
    """Plans, starts and verifies the restarts of this node's runs.

    `job_logs` gives the logs of a job, from its id and the start of its run.
    """

    def __init__(
        self,
        settings: CollectorSettings,
        state_dir: Path,
        runs: FollowedRuns,
        job_logs: Callable[[str, float], Sequence[str]],
    ) -> None:
        self._is_allowed = settings.allow_cancel
        self._runs, self._job_logs = runs, job_logs
        # Nodes that share a home folder share their default state folder too.
        self._store = RecordStore(state_dir / "restarts" / f"node-{settings.node}")
        self._recorder = Recorder(self._store, runs)
        self._verifier = Verifier(self._recorder, runs, settings.log_patterns)
        self.has_seen_training = self._verifier.has_seen_training
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._starts: set[asyncio.Task[Relaunch]] = set()
        self._failures = Failures("Restarts")
        self._has_recovered = False

    def note_sample(self) -> None:
        """Record what the latest sample has shown. This never blocks."""
        if self._is_allowed:
            self._recorder.note_sample()

    def note_stop(self, run: str) -> None:
        """Note a step of the run's cancel, which may be the first stage of a restart."""
        self._recorder.note_stop(run)

    async def maintain(self) -> None:
        """Take up the checks that an earlier collector left, and delete expired records."""
        with self._failures.attempt("The stored records cannot be read"):
            await self._recorder.sweep()
            if self._is_allowed and not self._has_recovered:
                await self._recorder.load()
                self._has_recovered = True
                for run in list(self._recorder.attempts):
                    await self._take_up(run)

    def close(self) -> None:
        """Stop all background work. A run that was started goes on."""
        self._recorder.close()
        self._verifier.close()
        for task in self._starts:
            task.cancel()

    async def plan(self, run: str, *, knows_all_runs: bool) -> RestartPlan:
        """Say how the run would be started again. Raises `RefusedError` if it cannot be."""
        record = await self._record_of(run, knows_all_runs=knows_all_runs)
        await self._take_up(run)
        attempt = self._recorder.attempts.get(run)
        if attempt and self._has_begun(record, attempt):
            raise RefusedError(_STARTED_ALREADY)
        for earlier in self._recorder.attempts.values():
            if earlier.restart == record.restart and earlier.relaunch.verdict == "from_start":
                raise RefusedError(
                    "this command began from the start when it should have resumed. Correct "
                    "`GPUWARD_RESUME_ARGS` or the script, and start it by hand"
                )
        if record.job:
            self._job_logs(record.job, record.since)  # the answer is then at hand for the start
        return (await self._make_plan(record)).as_plan()

    async def start(self, request: StartAgain, *, knows_all_runs: bool) -> Relaunch:
        """Start the run again, unless this restart has done so. This goes on if it is cancelled."""
        task = asyncio.create_task(self._start(request, knows_all_runs=knows_all_runs))
        self._starts.add(task)
        task.add_done_callback(self._forget_start)
        return await asyncio.shield(task)

    async def check(self, request: CheckResume) -> Relaunch:
        """Report on a restart that has been started."""
        run = request.run
        await self._recorder.load()
        await self._take_up(run)
        attempt = self._recorder.attempts.get(run)
        if attempt is None or attempt.restart != request.cancel or not self._is_watchable(run):
            raise RefusedError("its node has no record of this restart")
        if attempt.relaunch.verdict is None:
            await self._verifier.add_logs(run, request.logs)
        if request.resumed:
            await self._verifier.stop_watching(run)
            if self._recorder.attempts[run].relaunch.verdict in (None, "unclear"):
                await self._verifier.conclude(run, Finding("resumed"))
        attempt = self._recorder.attempts[run]
        relaunch = attempt.relaunch
        if relaunch.verdict in ("resumed", "unclear") and self._verifier.has_exited(attempt):
            return relaunch.model_copy(update={"has_ended": True})
        return relaunch

    def _forget_start(self, task: asyncio.Task[Relaunch]) -> None:
        self._starts.discard(task)
        if not task.cancelled():
            task.exception()  # its request may have been given up, and a repeat meets it again

    async def _start(self, request: StartAgain, *, knows_all_runs: bool) -> Relaunch:
        run, folder = request.run, self._store.folder_of(request.run)
        await self._wait_for_last_read(run)
        record = await self._record_of(run, knows_all_runs=knows_all_runs)
        async with self._locks[run]:
            async with starter.locked_marker(folder) as marker:
                await self._note_start(run, marker.process)
                attempt = self._recorder.attempts.get(run)
                if attempt and attempt.restart == request.cancel:
                    if self._is_watchable(run):
                        self._verifier.watch(run)
                        return attempt.relaunch
                    if marker.error:
                        raise starter.could_not_start(marker.error)
                if marker.process or (attempt and self._has_begun(record, attempt)):
                    raise RefusedError(_STARTED_ALREADY)
                await in_thread(marker.reset)
                plan = await self._prepare(record, request)
            if plan.command:
                try:
                    process, notes = await starter.start(folder, plan.command.rights.slice)
                except RefusedError:
                    await self._remove_spare(record)
                    raise
                await self._note_start(run, process, notes)
                log.info("Started run %s again, as pid %s.", run, process.pid)
            self._verifier.watch(run)
            return self._recorder.attempts[run].relaunch

    async def _prepare(self, record: RunRecord, request: StartAgain) -> LocalPlan:
        """Do all that comes before the start. The caller holds the marker's lock."""
        run, owner = record.run, record.owner
        if living := self._recorder.living(record):
            if all(stat.exiting for stat in map(live_stat, living) if stat):
                raise OSError("its processes are still exiting")
            raise RefusedError(f"it is still running, as pid {living[0].pid}")
        plan = await self._make_plan(record, request.checkpoint)
        earlier = self._recorder.attempts.get(run)
        attempt, moves = preparation.intend(record, plan, request.cancel, earlier)
        await self._verifier.stop_watching(run)
        await self._remove_spare(record)
        await self._recorder.put_attempt(run, attempt)
        command, chosen = plan.command, plan.saves.chosen
        assert chosen is not None
        logs = [*(command.redirections.logs if command else ()), *record.logs]
        logs += self._job_logs(record.job, record.since) if record.job else ()
        attempt = await in_thread(partial(preparation.prepare, attempt, moves, chosen, logs), owner)
        await self._recorder.put_attempt(run, attempt)
        if command:
            order = preparation.with_restart_variables(command, attempt)
            await in_thread(partial(starter.write_order, self._store.folder_of(run), owner, order))
        return plan

    async def _remove_spare(self, record: RunRecord) -> None:
        """Remove the spare of an attempt that never began, so that its checkpoint is untouched."""
        if (attempt := self._recorder.attempts.get(record.run)) and attempt.spare_folder:
            await in_thread(
                partial(hidden_folder.remove_spare, Path(attempt.spare_folder)), record.owner
            )

    async def _take_up(self, run: str) -> None:
        """Watch the run's attempt, whose start an earlier collector may not have lived to see."""
        attempt = self._recorder.attempts.get(run)
        if attempt is None or not attempt.prepared:
            return
        if not self._is_watchable(run):
            async with (
                self._locks[run],
                starter.locked_marker(self._store.folder_of(run)) as marker,
            ):
                await self._note_start(run, marker.process)
        if self._is_watchable(run):
            self._verifier.watch(run)

    async def _note_start(
        self, run: str, process: ProcessId | None, notes: Sequence[str] = ()
    ) -> None:
        attempt = self._recorder.attempts.get(run)
        if process and attempt and attempt.process is None:
            changes = {"pid": process.pid, "notes": [*attempt.relaunch.notes, *notes]}
            fields = {
                "process": process,
                "boot": self._recorder.boot,
                "relaunch": attempt.relaunch.model_copy(update=changes),
            }
            with self._failures.attempt("A start cannot be stored"):  # the marker has it too
                await self._recorder.put_attempt(run, attempt.model_copy(update=fields))

    def _is_watchable(self, run: str) -> bool:
        """Whether the run's attempt has been started or, in a job, is left to the scheduler."""
        attempt, is_job = self._recorder.attempts[run], self._recorder.records[run].job is not None
        return attempt.prepared and (is_job or attempt.process is not None)

    def _has_begun(self, record: RunRecord, attempt: Attempt) -> bool:
        live = (each.local for each in self._runs.live.values())
        is_running = any(is_attempt_of(run, record, attempt) for run in live if run)
        return bool(attempt.process or attempt.relaunch.verdict or is_running)

    async def _make_plan(self, record: RunRecord, verified: str | None = None) -> LocalPlan:
        if (launch := await self._recorder.launch_of(record.run)) is None:
            raise RefusedError("it ended before its collector could read how it was started")
        work = partial(make_plan, record, launch, self._recorder.boot, verified)
        return await in_thread(work, record.owner)

    async def _wait_for_last_read(self, run: str) -> None:
        """Let the old run's watcher finish, so that it reads none of the new attempt's output."""
        deadline = time.monotonic() + _LAST_READ_WAIT_S
        while (followed := self._runs.live.get(run)) and time.monotonic() < deadline:
            if followed.local is None or any(map(live_stat, followed.local.processes)):
                return
            await asyncio.sleep(0.02)
        if followed:
            await self._runs.read(followed)

    async def _record_of(self, run: str, *, knows_all_runs: bool) -> RunRecord:
        """Return the run's record as of now, or refuse with the reason why it has none."""
        if followed := self._runs.get(run):
            if followed.local is None:
                raise RefusedError(
                    "gpuward sees only its files or its job, and no training process on this node"
                )
            if not followed.local.owner.can_impersonate:
                user = followed.local.user
                raise RefusedError(f"gpuward may not start {user}'s processes; run it as root")
            if not followed.ended:
                await self._runs.read(followed)
                self._recorder.note_sample()
        try:
            await self._recorder.refresh(run)
        except OSError as error:
            raise RefusedError(
                f"its collector cannot write to its state folder ({error.strerror})"
            ) from None
        record = self._recorder.records.get(run)
        if record is None and not knows_all_runs:
            raise OSError("its node has not listed its runs yet")
        if record is None:
            raise RefusedError(
                "its node no longer knows how it was started: it finished, or ended over a day ago"
            )
        if not record.owner.can_impersonate:
            user = user_name(record.owner.uid)
            raise RefusedError(f"gpuward may not start {user}'s processes; run it as root")
        return record
