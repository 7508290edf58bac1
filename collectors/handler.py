"""Answers the bot's requests. To support a new type of request, add an entry to `_ROUTES`."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from collectors.cancel.observations import Progress
from collectors.cancel.stopper import Stopper
from collectors.config import CollectorSettings
from collectors.diagnostics.gather import gather_diagnostics
from collectors.diagnostics.ranks import MAX_DUMPS_AT_ONCE
from collectors.requests import (
    Answer,
    BaseRequest,
    CancelStep,
    CheckResume,
    DiagnosticsRequest,
    DrainNode,
    End,
    EndJob,
    PlanRestart,
    Prepare,
    RefusedError,
    Request,
    RequeueJob,
    Signal,
    StartAgain,
    Verify,
)
from collectors.restart.restarter import Restarter
from collectors.run_files.containers.volumes import VOLUMES
from collectors.run_files.followed import FollowedRun, FollowedRuns
from collectors.run_files.view import RunFiles
from collectors.runs.local import LocalRun
from collectors.schedulers.poller import JobPoller


@dataclass
class LatestSample:
    """What the agent's samples have shown so far. The agent writes it and the handler reads it."""

    # Some sample has listed every run, so a run that is not being followed has ended.
    knows_all_runs: bool = False
    # The pids on this node's GPUs. None if the driver did not list them all.
    on_gpus: set[int] | None = None


class RequestHandler:
    """Carries out the bot's requests on this node, and returns an `Answer` to each."""

    def __init__(
        self,
        settings: CollectorSettings,
        state_dir: Path,
        runs: FollowedRuns,
        jobs: JobPoller,
        sight: LatestSample,
        now: Callable[[], float],
    ) -> None:
        self._settings = settings
        self._runs = runs
        self._jobs = jobs
        self._latest_sample = sight
        self._now = now
        self._stopper = Stopper(state_dir / "cancels")
        self.pauses, self.holds = self._stopper.pauses, self._stopper.holds
        self._dump_slots = asyncio.Semaphore(MAX_DUMPS_AT_ONCE)  # shared by all the node's runs
        self.restarter = Restarter(settings, state_dir, runs, self._job_logs)

    async def answer(self, request: Request) -> Answer:
        """Carry out a request. A refusal in the answer is final; a failure is worth a retry."""
        if self._now() > request.expires:
            return Answer(id=request.id, failure="the request came too late")
        try:
            return VOLUMES.shown(await self._dispatch(request))
        except RefusedError as refusal:
            return VOLUMES.shown(Answer(id=request.id, refusal=str(refusal)))
        except OSError as error:
            return Answer(id=request.id, failure=str(error))

    async def _dispatch(self, request: Request) -> Answer:
        # The class must match exactly, so that a new request never runs as the one that it extends.
        route = _ROUTES.get(type(request))
        if route is None:
            raise RefusedError(
                f"its collector has no handler for {type(request).__name__} requests; "
                "upgrade gpuward on that node"
            )
        if route.needs_allow_cancel and not self._settings.allow_cancel:
            raise RefusedError(f"{self._settings.node} is set to refuse cancels")
        if isinstance(request, CancelStep):
            self.restarter.note_stop(request.run)
        if isinstance(request, CancelStep | StartAgain):
            VOLUMES.keep(request.run)
        return await route.handle(self, request)

    async def _diagnostics(self, request: DiagnosticsRequest) -> Answer:
        followed = self._runs.get(request.run)
        if followed is None and self._jobs.kubernetes and ":queue:" in request.run:
            raise RefusedError("a pod's log is read only once it uses a GPU; use `kubectl logs`")
        if followed is None:
            raise RefusedError("its collector no longer knows it")
        report = await gather_diagnostics(followed, request, self._dump_slots)
        return Answer(id=request.id, glimpse=report)

    async def _prepare(self, request: Prepare) -> Answer:
        followed = self._runs.get(request.run)
        if followed is None and not self._latest_sample.knows_all_runs:
            return Answer(id=request.id, failure="its node has not listed its runs yet")
        files = await self._current_files(request, followed)
        source = followed.subject if followed and not followed.ended else None
        step = followed.watcher.step if followed else None
        await self._stopper.prepare(
            _plan_key(request),
            source,
            files,
            step,
            for_sigterm=request.for_sigterm,
            has_saved=request.has_saved,
        )
        await self._spare_others(request)
        return Answer(id=request.id)

    async def _signal(self, request: Signal) -> Answer:
        key = _plan_key(request)
        self._stopper.set_script_paused(key, paused=request.pause_script)
        await self._stopper.signal(key, request.delay_s)
        return Answer(id=request.id)

    async def _verify(self, request: Verify) -> Answer:
        key = _plan_key(request)
        self._stopper.set_script_paused(key, paused=request.pause_script)
        if request.freeze_if is None:
            self._stopper.thaw(key)
            return await self._stop_status(request)
        await self._spare_others(request)
        frozen = await self._stopper.freeze(key, request.freeze_if)
        return await self._stop_status(request, held_back=not frozen)

    async def _end(self, request: End) -> Answer:
        key = _plan_key(request)
        await self._spare_others(request)
        self._stopper.set_script_paused(key, paused=request.pause_script)
        allowed = request.only_if is None or await self._stopper.freeze(key, request.only_if)
        if allowed:
            await self._stopper.end(key)
        return await self._stop_status(request, held_back=not allowed)

    async def _spare_others(self, request: CancelStep) -> None:
        followed = self._runs.get(request.run)
        if followed and followed.local:
            live = (each.local for each in self._runs.live.values() if not each.ended)
            others = [run for run in live if run and not _is_part_of(run, followed.local)]
            await self._stopper.spare_others(
                _plan_key(request), followed.local, others, request.takes_along
            )

    async def _end_job(self, request: EndJob) -> Answer:
        return await self._jobs.end(request)

    async def _plan_restart(self, request: PlanRestart) -> Answer:
        knows_all_runs = self._latest_sample.knows_all_runs
        self._check_saves_last(request.run)
        plan = await self.restarter.plan(request.run, knows_all_runs=knows_all_runs)
        return Answer(id=request.id, plan=plan)

    def _check_saves_last(self, run: str) -> None:
        followed = self._runs.get(run)
        folders = followed.view.output_dirs if followed else ()
        storage = [VOLUMES.vanishes(run, folder) for folder in folders]
        if storage and all(storage):
            raise RefusedError(
                f"its checkpoints are on {storage[0]}, which is deleted with its pod. Save them "
                "on a persistent volume"
            )

    async def _start_again(self, request: StartAgain) -> Answer:
        knows_all_runs = self._latest_sample.knows_all_runs
        if request.checkpoint and (followed := self._runs.get(request.run)):
            path = VOLUMES.from_shown(request.checkpoint, followed.view.output_dirs)
            request = request.model_copy(update={"checkpoint": path})
        relaunch = await self.restarter.start(request, knows_all_runs=knows_all_runs)
        return Answer(id=request.id, relaunch=relaunch)

    async def _check_resume(self, request: CheckResume) -> Answer:
        return Answer(id=request.id, relaunch=await self.restarter.check(request))

    def _job_logs(self, job: str, started: float) -> list[str]:
        return self._jobs.logs_of(job, started)

    async def _requeue_job(self, request: RequeueJob) -> Answer:
        return await self._jobs.requeue(request)

    async def _drain_node(self, request: DrainNode) -> Answer:
        return await self._jobs.drain(request)

    async def _stop_status(self, request: CancelStep, *, held_back: bool = False) -> Answer:
        """Answer with what the run has saved and which of its processes are still alive."""
        followed = self._runs.get(request.run)
        files = await self._current_files(request, followed)

        async def read_progress() -> Progress:
            if followed is None:
                return Progress()
            await self._runs.read(followed, list(map(Path, request.others_dirs)))
            watcher = followed.watcher
            error = watcher.reading.error.text if watcher.reading.error else None
            return Progress(watcher.position, watcher.usual_progress_gap_s, error, watcher.step)

        on_gpus = self._latest_sample.on_gpus
        key, vanishes = _plan_key(request), partial(VOLUMES.vanishes, request.run)
        status = await self._stopper.status(key, files, on_gpus, read_progress, vanishes)
        return Answer(id=request.id, status=status.model_copy(update={"held_back": held_back}))

    async def _current_files(self, request: CancelStep, followed: FollowedRun | None) -> RunFiles:
        """Return the run's files, after reading them again if other runs may save among them."""
        if followed is None:
            return RunFiles()
        if request.others_dirs or not _has_its_own_folder(followed.view):
            # In a shared folder, only a new read shows whether a new checkpoint is this run's.
            await self._runs.read(followed, list(map(Path, request.others_dirs)))
        return followed.view


@dataclass(frozen=True)
class _Route:
    """How one type of request is handled."""

    handle: Callable[[RequestHandler, Any], Awaitable[Answer]]
    needs_allow_cancel: bool  # refused on a node with `collector.allow_cancel = false`


_ROUTES: dict[type[BaseRequest], _Route] = {
    DiagnosticsRequest: _Route(RequestHandler._diagnostics, needs_allow_cancel=False),
    Prepare: _Route(RequestHandler._prepare, needs_allow_cancel=True),
    Signal: _Route(RequestHandler._signal, needs_allow_cancel=True),
    Verify: _Route(RequestHandler._verify, needs_allow_cancel=True),
    End: _Route(RequestHandler._end, needs_allow_cancel=True),
    EndJob: _Route(RequestHandler._end_job, needs_allow_cancel=True),
    PlanRestart: _Route(RequestHandler._plan_restart, needs_allow_cancel=True),
    StartAgain: _Route(RequestHandler._start_again, needs_allow_cancel=True),
    CheckResume: _Route(RequestHandler._check_resume, needs_allow_cancel=True),
    RequeueJob: _Route(RequestHandler._requeue_job, needs_allow_cancel=True),
    DrainNode: _Route(RequestHandler._drain_node, needs_allow_cancel=True),
}


def _plan_key(request: CancelStep) -> str:
    """Return the plan's name. It includes the run, since a cancel may cover several local parts."""
    return f"{request.cancel}-{hashlib.sha256(request.run.encode()).hexdigest()[:12]}"


def _is_part_of(other: LocalRun, run: LocalRun) -> bool:
    """Whether the two are the same run, or parts of one distributed run."""
    return other.id == run.id or (run.group is not None and other.group == run.group)


def _has_its_own_folder(files: RunFiles) -> bool:
    return bool(files.output_dirs) and files.own_saves is None
