"""Has Grid Engine run a job again: checks it, holds and reschedules it, and releases it.

Nothing is remembered between steps. The job's start time tells whether it has been rescheduled, and
a variable in its context tells that the hold is gpuward's. The variable goes once the job is
released. Grid Engine appends to a job's logs, so those need no care.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Literal

from collectors.events import Record
from collectors.host.files import printable
from collectors.requests import RefusedError, Requeue, RequeueJob
from collectors.schedulers import requeue_checks as checks
from collectors.schedulers.commands import AskCommand
from collectors.schedulers.gridengine_output import Found

# The kinds of hold that `qhold -h` sets: a user's and an operator's. Each is released by itself.
_HoldKind = Literal["u", "o"]
_NEEDS_ITS_SCRIPT = (
    "Grid Engine can reschedule a job only while its script runs. If the trainer saves and exits, "
    "and the script ends with it, as after `exec`, the job has to be submitted again."
)


class _Attempt(Record):
    """The attempt that is being replaced, and how gpuward holds the job."""

    job: str
    started: int
    hold: _HoldKind
    logs: list[str]  # those that the next attempt appends to, wherever it starts

    @property
    def number(self) -> str:
        return self.job.partition(".")[0]

    @property
    def variable(self) -> str:
        """The name of the mark. All the tasks of an array share one context."""
        return f"gpuward_restart_{self.job.replace('.', '_')}"


class GridEngineRequeue:
    """Carries out one `RequeueJob`."""

    def __init__(
        self,
        ask: AskCommand,
        find: Callable[[str], Awaitable[Found | None]],
        request: RequeueJob,
        now: float,
    ) -> None:
        self._ask, self._lookup, self._request, self._now = ask, find, request, now

    async def step(self) -> Requeue:
        """Take the step as far as it goes now. Raises `RefusedError` or `SchedulerError`."""
        if self._request.step == "check":
            return await self._check()
        old = checks.read_attempt(_Attempt, self._request)
        progress = await (self._hold(old) if self._request.step == "hold" else self._release(old))
        return progress.model_copy(update={"attempt": self._request.attempt})

    async def _check(self) -> Requeue:
        found = await self._find(self._request.job)
        job = found.job
        checks.check_same_attempt(job, self._request, self._now)
        await self._check_rerunnable(found)
        patterns = (path for by_host in found.submission.paths.values() for path in by_host.items())
        varies_by_host = any(host or "$HOSTNAME" in path for host, path in patterns)
        old = _Attempt(
            job=job.id,
            started=int(job.started or 0),
            hold=await self._hold_kind(found),
            logs=[] if varies_by_host else [*map(printable, job.logs)],
        )
        _check_no_other_hold(found, old)
        return Requeue(
            done=True,
            attempt=old.model_dump_json(),
            command=f"qmod -rj {job.id}",
            kills_outright=True,
            notes=[_NEEDS_ITS_SCRIPT],
        )

    async def _hold(self, old: _Attempt) -> Requeue:
        found = await self._find(old.job)
        _check_no_other_hold(found, old)
        if found.job.started == old.started:
            await self._check_rerunnable(found)
            await self._ask("qalter", "-ac", f"{old.variable}={old.started}", old.number)
            # The hold comes first. No later attempt can then start, and be hit by a repeat.
            await self._ask("qhold", "-h", old.hold, old.job)
            await self._ask("qmod", "-rj", old.job)
            return Requeue()
        if found.job.state != "pending" or not _is_held(found):
            raise checks.requeued_by_others(found.job)
        return Requeue(done=True)

    async def _release(self, old: _Attempt) -> Requeue:
        found = await self._find(old.job)
        if found.job.started == old.started:
            raise checks.not_held(found.job)
        if _is_marked(found, old):
            await self._ask("qrls", "-h", old.hold, old.job)
            await self._ask("qalter", "-dc", old.variable, old.number)
            found = await self._find(old.job)
        if found.job.state == "pending":
            _check_no_other_hold(found, old)
        notes = []
        if avoid := ", ".join(self._request.avoid):
            notes.append(f"It may start on {avoid} again. Under Grid Engine, drain a node instead.")
        return Requeue(done=True, logs=found.job.logs or old.logs, notes=notes)

    async def _find(self, job_id: str) -> Found:
        found = await self._lookup(job_id)
        if found is None:
            raise RefusedError(
                f"job {job_id} is not in Grid Engine's queue, and a job that has ended cannot be "
                "rescheduled. Submit it again"
            )
        checks.check_job_owner(found.job, self._request)
        if "d" in found.entry.letters:
            raise checks.cancelled(found.job)
        return found

    async def _check_rerunnable(self, found: Found) -> None:
        """Raise `RefusedError` unless qmod would reschedule the job. It exits with 0 either way."""
        job_id, rerunnable = found.job.id, found.submission.rerunnable
        if found.submission.interactive:
            raise RefusedError(
                f"job {job_id} is interactive (qrsh or qlogin), and Grid Engine reschedules only "
                "batch jobs. Submit it with `qsub -r y`"
            )
        if rerunnable is None and found.entry.queue:
            settings = await self._ask("qconf", "-sq", found.entry.queue)
            rerunnable = bool(re.search(r"^rerun +TRUE", settings or "", re.M | re.I))
        if not rerunnable:
            raise RefusedError(
                f"job {job_id} is not rerunnable. To allow a restart, run "
                f"`qalter -r y {job_id.partition('.')[0]}`, or submit with `-r y`"
            )

    async def _hold_kind(self, found: Found) -> _HoldKind:
        """Return an operator's hold if possible, which leaves the owner's own hold free for use."""
        account = (await self._ask("id", "-un") or "").strip().rpartition("\n")[2]
        for option in ("-sm", "-so"):  # the managers, then the operators
            if account in (await self._ask("qconf", option, harmless="defined") or "").split("\n"):
                return "o"
        if account == found.job.user:
            return "u"
        raise RefusedError(
            f"gpuward's account may not reschedule the jobs of {found.job.user}. Run the collector "
            "as a Grid Engine manager or operator, or as the job's owner"
        )


def _is_held(found: Found) -> bool:
    return "h" in found.entry.letters


def _is_marked(found: Found, old: _Attempt) -> bool:
    return found.submission.context.get(old.variable) == str(old.started)


def _check_no_other_hold(found: Found, old: _Attempt) -> None:
    if _is_held(found) and not _is_marked(found, old):
        raise RefusedError(
            f"job {old.job} has a hold that is not gpuward's. To remove it, run `qrls {old.job}`"
        )
