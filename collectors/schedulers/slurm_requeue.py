"""Has Slurm run a job again under the same id: checks it, requeues it held, and releases it.

Nothing is remembered between steps. Slurm's restart count tells whether the job has been requeued,
and a mark in the job's comment tells that the hold is gpuward's. The mark goes once the job is
released.
"""

import asyncio
import re
from contextlib import suppress

from collectors.events import Record
from collectors.host.files import printable
from collectors.requests import RefusedError, Requeue, RequeueJob
from collectors.schedulers import requeue_checks as checks
from collectors.schedulers.base import SchedulerError
from collectors.schedulers.commands import parsing
from collectors.schedulers.names import expand_hosts
from collectors.schedulers.slurm_avoid import Spares
from collectors.schedulers.slurm_commands import SlurmCommands
from collectors.schedulers.slurm_job import SlurmJob, excluded_nodes, find_job, log_streams, update
from collectors.schedulers.slurm_logs import keep_logs, next_logs
from collectors.schedulers.slurm_nodes import SlurmNode, list_nodes

_MARK = re.compile(r" ?gpuward-restart-([0-9]+)$")
_FINISHED = "already finished"  # Slurm refuses any update of a job that has ended
# A job that starts again in the second in which it was ended can fail: "Job credential revoked".
_CREDENTIAL_WAIT_S = 2.0
_VERDICT_WAIT_S = 60.0  # Slurm tries to schedule every job at least this often, by default
_CLOCK_MARGIN_S = 10.0
# Slurm shows a job's script to those who may requeue it. This prints only the error, if any.
_TEST_RIGHTS = 'scontrol write batch_script "$1" - 2>&1 >/dev/null'
# A job that has ended can be marked only after its requeue. One shell does both, because it runs to
# its end even if the collector is killed.
_REQUEUE_THEN_MARK = 'scontrol requeuehold "$1" && scontrol update "JobId=$1" "Comment=$2"'


class _Attempt(Record):
    """The attempt that is being replaced, with what Slurm forgets about it at a requeue."""

    job: str
    restarts: int
    started: float
    nodes: str
    excluded: str
    batch_host: str
    stdout: str


class SlurmRequeue:
    """Carries out one `RequeueJob`."""

    def __init__(self, slurm: SlurmCommands, request: RequeueJob, now: float) -> None:
        self._slurm, self._request, self._now = slurm, request, now

    async def step(self) -> Requeue:
        """Take the step as far as it goes now. Raises `RefusedError` or `SchedulerError`."""
        if self._request.step == "check":
            return await self._check()
        old = checks.read_attempt(_Attempt, self._request)
        progress = await (self._hold(old) if self._request.step == "hold" else self._release(old))
        return progress.model_copy(update={"attempt": self._request.attempt})

    async def _check(self) -> Requeue:
        job = await self._find(self._request.job)
        checks.check_same_attempt(job.job, self._request, self._now)
        await self._check_allowed(job)
        streams = await log_streams(self._slurm, job, job.row.batch_host)
        old = _Attempt(
            job=job.job.id,
            restarts=job.job.restarts or 0,
            started=job.job.started or 0,
            nodes=job.nodes,
            excluded=await excluded_nodes(self._slurm, job),
            batch_host=job.row.batch_host,
            stdout=printable(streams.get("StdOut", "")),
        )
        return Requeue(
            done=True,
            attempt=old.model_dump_json(),
            command=f"scontrol requeue {old.job}",
            avoidable=Spares(job, old.nodes, old.excluded, await self._nodes()).avoidable(),
        )

    async def _hold(self, old: _Attempt) -> Requeue:
        job = await self._find(old.job)
        if _is_attempt(job, old):
            if job.completing:  # it may turn out to have been cancelled
                return Requeue()
            await self._check_allowed(job)
            await self._requeue(job, old)
            job = await self._find(old.job)
            if _is_attempt(job, old):
                return Requeue()
        _check_is_next(job, old)
        if not _waits_held(job):
            raise checks.requeued_by_others(job.job)
        _check_own_hold(job)
        if job.completing:
            return Requeue()
        notes = await keep_logs(self._slurm, job, old.batch_host, old.stdout)
        return Requeue(done=True, notes=notes)

    async def _requeue(self, job: SlurmJob, old: _Attempt) -> None:
        marked = f"{_MARK.sub('', job.comment)} gpuward-restart-{old.restarts + 1}".lstrip()
        if job.job.is_over:
            await self._slurm.script(_REQUEUE_THEN_MARK, old.job, marked)
            return
        await update(self._slurm, job, f"Comment={marked}", harmless=_FINISHED)
        # `Incomplete` spares a job that has ended since it was read, as by a person's scancel.
        await self._slurm.ask("scontrol", "requeuehold", "Incomplete", old.job)

    async def _release(self, old: _Attempt) -> Requeue:
        job = await self._find_next(old)
        if job.job.state == "pending" and job.completing:
            return Requeue()
        if _is_marked(job) and (_waits_held(job) or job.eligible_at > self._now):
            await asyncio.sleep(_CREDENTIAL_WAIT_S)
            job = await self._find_next(old)
            if _waits_held(job):
                await self._lift_hold(job, old)
            # If Slurm refuses this, the job only waits longer, and a note says so.
            with suppress(SchedulerError):
                await update(self._slurm, job, "StartTime=now")
            job = await self._find_next(old)
        if _waits_held(job):  # Slurm has rejected the excluded nodes; the next call undoes them
            return Requeue()
        excluded = await excluded_nodes(self._slurm, job)
        if excluded != old.excluded and self._awaits_verdict(job):
            return Requeue()
        logs = await next_logs(self._slurm, job)
        if _is_marked(job):
            await update(self._slurm, job, f"Comment={_MARK.sub('', job.comment)}", _FINISHED)
        return Requeue(done=True, logs=logs, notes=self._release_notes(job, excluded))

    async def _lift_hold(self, job: SlurmJob, old: _Attempt) -> None:
        excluded = await excluded_nodes(self._slurm, job)
        if job.reason == "BadConstraints":
            if excluded == old.excluded:
                raise RefusedError(
                    f"Slurm has no nodes that can run job {old.job} (BadConstraints), and holds "
                    f"it. Correct its request, then run `scontrol release {old.job}`"
                )
            await update(self._slurm, job, f"ExcNodeList={old.excluded}")
        else:
            await keep_logs(self._slurm, job, old.batch_host, old.stdout)
            await self._exclude(job, old, excluded)
        await self._slurm.ask("scontrol", "release", old.job)

    async def _exclude(self, job: SlurmJob, old: _Attempt, excluded: str) -> None:
        """Add the nodes to avoid to the job's own list, as far as it can do without them."""
        if not self._request.avoid:
            return
        nodes = await self._nodes()
        chosen = Spares(job, old.nodes, excluded, nodes).choose(self._request.avoid)
        if names := [nodes[name].name for name in _not_in(excluded, chosen)]:
            merged = ",".join(filter(None, [excluded, *names]))
            await update(self._slurm, job, f"ExcNodeList={merged}")

    def _awaits_verdict(self, job: SlurmJob) -> bool:
        """Whether Slurm is about to try the job, and may then find that it has nowhere to run."""
        untried = job.job.state == "pending" and job.reason in ("None", "BeginTime")
        return untried and -_CLOCK_MARGIN_S < self._now - job.eligible_at < _VERDICT_WAIT_S

    def _release_notes(self, job: SlurmJob, excluded: str) -> list[str]:
        notes = []
        if kept := _not_in(excluded, self._request.avoid):
            notes.append(
                f"It may start on {', '.join(kept)} again, because no other node is known to "
                "suit it."
            )
        wait_s = job.eligible_at - self._now
        if job.job.state == "pending" and wait_s > _CLOCK_MARGIN_S:
            notes.append(
                f"Slurm makes it wait {wait_s:.0f} s before it may start, and did not let gpuward "
                "skip that."
            )
        return notes

    async def _find(self, job_id: str) -> SlurmJob:
        job = await find_job(self._slurm, job_id)
        if job is None:
            raise RefusedError(
                f"Slurm no longer lists job {job_id}, as it forgets a job some minutes after its "
                "end. Submit it again"
            )
        checks.check_job_owner(job.job, self._request)
        checks.check_not_cancelled(job.job)
        return job

    async def _find_next(self, old: _Attempt) -> SlurmJob:
        """Return the job, provided that it is the next attempt, and is held by nobody else."""
        job = await self._find(old.job)
        if _is_attempt(job, old):
            raise checks.not_held(job.job)
        _check_is_next(job, old)
        if _waits_held(job):
            _check_own_hold(job)
        return job

    async def _check_allowed(self, job: SlurmJob) -> None:
        job_id = job.job.id
        if not job.is_batch:
            raise RefusedError(
                f"job {job_id} is interactive (srun or salloc), and Slurm requeues only batch "
                "jobs. Submit it with sbatch"
            )
        if "+" in job_id:
            raise RefusedError(
                f"job {job_id} is part of a heterogeneous job, which Slurm requeues only as a "
                f"whole. Run `scontrol requeue {job_id.partition('+')[0]}`"
            )
        if not job.may_requeue:
            raise RefusedError(
                f"job {job_id} may not be requeued, by `--no-requeue` or the cluster's default. "
                f"To allow it, run `scontrol update JobId={job_id} Requeue=1`"
            )
        if job.held:
            raise _held_by_others(job)
        error = await self._slurm.script(_TEST_RIGHTS, job_id)
        if "Invalid user id" in error or "permission denied" in error:
            raise RefusedError(
                f"gpuward's account may not requeue the jobs of {job.job.user}. Run the collector "
                "as root, as a Slurm operator or as the job's owner"
            )

    async def _nodes(self) -> dict[str, SlurmNode]:
        try:
            return await list_nodes(self._slurm)
        except SchedulerError as error:
            if "permission denied" in str(error):  # PrivateData=nodes, so no spare node is known
                return {}
            raise


def _is_attempt(job: SlurmJob, old: _Attempt) -> bool:
    """Whether the job has not been requeued since `check`."""
    # Slurm may list no start time while the job completes.
    same_start = job.completing or job.job.started == old.started
    return job.job.restarts == old.restarts and same_start


def _check_is_next(job: SlurmJob, old: _Attempt) -> None:
    if job.job.restarts != old.restarts + 1:
        raise checks.requeued_by_others(job.job)


def _waits_held(job: SlurmJob) -> bool:
    return job.held and job.job.state == "pending"


def _is_marked(job: SlurmJob) -> bool:
    mark = _MARK.search(job.comment)
    return mark is not None and int(mark[1]) == job.job.restarts


def _check_own_hold(job: SlurmJob) -> None:
    # A hold that a person places after gpuward's release has another reason, such as JobHeldUser.
    by_requeue = "requeued in held state" in job.reason.lower() or job.reason == "BadConstraints"
    if not (by_requeue and _is_marked(job)):
        raise _held_by_others(job)


def _held_by_others(job: SlurmJob) -> RefusedError:
    return RefusedError(
        f"job {job.job.id} has a hold that is not gpuward's. "
        f"To remove it, run `scontrol release {job.job.id}`"
    )


def _not_in(hosts: str, names: list[str]) -> list[str]:
    """Return the names that a list in Slurm's notation lacks."""
    with parsing("squeue"):
        listed = set(expand_hosts(hosts))
    return [name for name in names if name not in listed]
