"""`/cancel` and its buttons. Each press is authorised afresh: it may be old, or someone else's."""

from typing import NoReturn

from bot.bus import Bus
from bot.cancel import ways
from bot.cancel.desk import CancelChange
from bot.cancel.record import AuditEntry, Cancel, JobEnding, Mode, Target
from bot.cancel.report import report
from bot.cards import Card, Reply
from bot.clock import time_of_day
from bot.commands import offers
from bot.commands.base import Caller, CommandError, not_allowed
from bot.commands.naming import find_run, run_by_id
from bot.state.jobs import JobInfo, Queue
from bot.state.run import Run

_AUDIT_ROWS = 30
_CLOCK_SLACK_S = 2


class Cancelling:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._engine = bus, bus.engine
        self._cluster, self._desk = bus.engine.cluster, bus.engine.cancels

    def typed(self, text: str, caller: Caller) -> Reply:
        if not text:
            return Reply(offers.cancellable(self._engine, caller))
        _, job = self._job(text.lower().removeprefix("job "))
        live = (run for run in self._cluster.runs.values() if run.ended_at is None)
        pids = (run for run in live if any(text in map(str, part.pids) for part in run.parts))
        if job and (other := next((run for run in pids if run.job != job.id), None)):
            raise CommandError(
                f"`{text}` is both a job and a pid. Name `job {text}`, or `{other.address}`."
            )
        if job and len(self._cluster.in_job(job.user, job.id)) != 1:
            return self.offer_job(job.id, caller)
        in_job = self._cluster.in_job(job.user, job.id) if job else ()
        return self._offer(in_job[0] if in_job else find_run(self._cluster, text), caller)

    def offer(self, run_id: str, caller: Caller) -> Reply:
        return self._offer(run_by_id(self._cluster, run_id), caller)

    def begin(self, mode: Mode, value: str, caller: Caller) -> Reply:
        run = run_by_id(self._cluster, value.removesuffix(offers.ALONE))
        if cancel := self._check(run, caller):
            return about(cancel)  # a second click
        offered = offers.modes(self._engine, run)
        if mode not in offered:
            others = " or ".join(f"“{ways.LABELS[each]}”" for each in offered)
            why = f"“{ways.LABELS[mode]}” would not work on {run.title}. Use {others}."
            self._refuse(caller, run.title, run.user, why)
        now, by_owner = self._bus.clock(), run.user in caller.accounts
        if warning := self._desk.active_on(run.id):
            self._bus.carry_out(
                self._desk.conclude(warning, "called_off", "a person took over", now)
            )
        return self._carry_out(
            *self._desk.begin(
                run, mode, caller.name, now, by_owner=by_owner, alone=value.endswith(offers.ALONE)
            )
        )

    def offer_job(self, job_id: str, caller: Caller) -> Reply:
        _, job = self._checked_job(job_id, caller)
        cancel = self._desk.active_on(f"job {job.id}")
        return about(cancel) if cancel else Reply(offers.for_job(self._engine, job))

    def end_job(self, fingerprint: str, caller: Caller) -> Reply:
        job_id, *shown = fingerprint.split()
        queue, job = self._checked_job(job_id, caller)
        if cancel := self._desk.active_on(f"job {job.id}"):
            return about(cancel)
        _, *current = offers.job_fingerprint(self._engine, job).split()
        title = offers.job_title(job)
        if len(shown) != len(current) or any(
            not then.isdecimal() or int(now) > int(then) + _CLOCK_SLACK_S
            for then, now in zip(shown, current, strict=True)
        ):
            self._refuse(
                caller, title, job.user, f"{title} has changed since it was shown. Ask again."
            )
        ending = JobEnding(job.id, Target(queue.poller, job.id), job.state == "pending", True)
        by_owner = job.user in caller.accounts
        return self._carry_out(
            *self._desk.begin_on_job(
                ending, title, job.user, caller.name, self._bus.clock(), by_owner=by_owner
            )
        )

    def overrule(self, cancel_id: str, caller: Caller, *, stop: bool) -> Reply:
        if (cancel := self._desk.get(cancel_id)) is None:
            raise CommandError("That cancel is over. Nothing was changed.")
        self._authorise(caller, cancel.title, cancel.owner)
        changes = self._desk.overrule(cancel, caller.name, self._bus.clock(), stop=stop)
        return self._carry_out(cancel, changes)

    def audit(self, caller: Caller) -> Card:
        """Admins see everything; others, what they did and what was done to their runs."""
        people = None if caller.admin else {caller.name, *caller.accounts}
        entries = self._bus.store.audit(people, _AUDIT_ROWS)
        lines = [f"{time_of_day(e.time)}  {e.who}, on {e.title}: {e.what}" for e in entries]
        return Card("Cancels, newest first" if lines else "No cancels yet", lines=tuple(lines))

    def _offer(self, run: Run, caller: Caller) -> Reply:
        cancel = self._check(run, caller)
        return about(cancel) if cancel else Reply(offers.for_run(self._engine, run))

    def _check(self, run: Run, caller: Caller) -> Cancel | None:
        """Returns the cancel that is already under way, if there is one."""
        self._authorise(caller, run.title, run.user)
        if (cancel := self._desk.active_on(run.id)) and cancel.stage != "warning":
            return cancel
        if run.ended_at is not None:
            self._refuse(caller, run.title, run.user, f"{run.title} has already ended.")
        if not offers.modes(self._engine, run):
            why = f"No collector or scheduler can stop {run.title} from here."
            self._refuse(caller, run.title, run.user, why)
        for node in ways.collector_nodes(run, self._cluster):
            if node not in self._bus.collectors:
                why = f"{node} is unreachable, and all of {run.title} must stop at once."
                self._refuse(caller, run.title, run.user, why)
        return None

    def _job(self, typed: str) -> tuple[Queue | None, JobInfo | None]:
        found = ((queue, queue.jobs.get(typed)) for queue in self._cluster.queues)
        return next(((queue, job) for queue, job in found if job and not job.is_over), (None, None))

    def _checked_job(self, job_id: str, caller: Caller) -> tuple[Queue, JobInfo]:
        queue, job = self._job(job_id)
        if queue is None or job is None:
            raise CommandError(f"Job {job_id} is not in the queue. Nothing was changed.")
        self._authorise(caller, offers.job_title(job), job.user)
        return queue, job

    def _authorise(self, caller: Caller, title: str, owner: str | None) -> None:
        if not caller.may_control(owner):
            self._refuse(caller, title, owner, not_allowed(caller, title, owner))
        if self._engine.config.alerts.shadow:
            self._refuse(caller, title, owner, "gpuward is in shadow mode, and cancels nothing.")

    def _refuse(self, caller: Caller, title: str, owner: str | None, why: str) -> NoReturn:
        entry = AuditEntry(self._bus.clock(), caller.name, f"was refused: {why}", title, owner)
        self._bus.carry_out([entry])
        raise CommandError(f"{why} Nothing was changed.")

    def _carry_out(self, cancel: Cancel, changes: list[CancelChange]) -> Reply:
        self._bus.carry_out(changes)
        return about(cancel)


def about(cancel: Cancel) -> Reply:
    done_badly = cancel.stage == "done" and not cancel.succeeded
    return Reply(report(cancel), failed=done_badly or cancel.stage == "asking", cancel=cancel.id)
