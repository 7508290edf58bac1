"""`/cancel` and its buttons.

Every press is authorised again, because the button may be old or may be in someone else's message.
"""

from collections.abc import Iterable
from typing import NoReturn

from bot.cancel import planning
from bot.cancel.manager import CancelChange, card_of
from bot.cancel.record import AuditEntry, Cancel, JobEnding, Mode, Target
from bot.clock import time_of_day
from bot.commands import cancel_prompts
from bot.commands.base import Caller, CommandContext, CommandError, may_act, not_allowed
from bot.commands.lookup import find_run, run_by_id
from bot.state.jobs import JobInfo, Queue
from bot.state.joining import is_published
from bot.state.pod_endings import is_in_workload
from bot.state.run import Run
from bot.text.cards import Card, Reply

_AUDIT_ROWS = 30
_CLOCK_SLACK_S = 2  # a start time can differ by this much between two polls


class CancelCommands:
    """Checks who may cancel what, shows the confirmation prompts, and starts cancels."""

    def __init__(self, bus: CommandContext) -> None:
        self._context, self._engine = bus, bus.engine
        self._cluster, self._cancels = bus.engine.cluster, bus.engine.cancels

    def typed(self, text: str, caller: Caller) -> Reply:
        """Handle `/cancel [RUN | JOB]`. It only shows a prompt, and stops nothing."""
        if not text:
            return Reply(cancel_prompts.cancellable(self._engine, caller))
        _, job = self._job(text.lower().removeprefix("job "))
        live = (run for run in self._cluster.runs.values() if run.ended_at is None)
        pids = (run for run in live if any(text in map(str, part.pids) for part in run.parts))
        if job and (other := next((run for run in pids if run.job != job.id), None)):
            raise CommandError(
                f"`{text}` is both a job and a pid. Name `job {text}`, or `{other.address}`."
            )
        in_job = self._cluster.in_job(job.user, job.id) if job else []
        if job and (len(in_job) != 1 or is_published(in_job[0], self._cluster.nodes)):
            return self.offer_job(job.id, caller)
        return self._offer(in_job[0] if in_job else find_run(self._cluster, text), caller)

    def offer(self, run_id: str, caller: Caller) -> Reply:
        """Handle the "Cancel…" button: show the prompt for a run."""
        return self._offer(run_by_id(self._cluster, run_id), caller)

    def begin(self, mode: Mode, value: str, caller: Caller) -> Reply:
        """Handle a button of a run's prompt: start the cancel."""
        run = run_by_id(self._cluster, cancel_prompts.run_id_of(value))
        cancel = self._check(run, caller)
        # An overdue wait for the next checkpoint offers "Save and cancel", which then replaces it.
        if cancel and not (cancel.stage == "waiting" and cancel.overdue and mode == "save"):
            return cancel_reply(cancel)  # a second click
        if not cancel_prompts.lists_dependants(self._engine, run, value):
            why = f"Another run now depends on {run.title}, and would stop with it. Ask again."
            self._refuse(caller, run.title, run.user, why)
        offered = cancel_prompts.modes(self._engine, run)
        if mode not in offered:
            others = " or ".join(f"“{planning.LABELS[each]}”" for each in offered)
            why = f"“{planning.LABELS[mode]}” would not work on {run.title}. Use {others}."
            self._refuse(caller, run.title, run.user, why)
        now, by_owner = self._context.clock(), run.user in caller.accounts
        if warning := self._cancels.active_on(run.id):
            self._context.commit(
                self._cancels.conclude(warning, "called_off", "a person took over", now)
            )
        return self._commit(
            *self._cancels.begin(
                run,
                mode,
                caller.name,
                now,
                by_owner=by_owner,
                alone=value.endswith(cancel_prompts.ALONE),
                asker=caller.reader,
            )
        )

    def offer_job(self, job_id: str, caller: Caller) -> Reply:
        """Show the prompt for ending a whole job."""
        _, job = self._checked_job(job_id, caller)
        cancel = self._cancels.active_on(f"job {job.id}")
        return cancel_reply(cancel) if cancel else Reply(cancel_prompts.for_job(self._engine, job))

    def end_job(self, fingerprint: str, caller: Caller) -> Reply:
        """Handle the button of a job's prompt: end the job, unless it has changed since."""
        job_id, *shown = fingerprint.split()
        queue, job = self._checked_job(job_id, caller)
        if cancel := self._cancels.active_on(f"job {job.id}"):
            return cancel_reply(cancel)
        _, *current = cancel_prompts.job_fingerprint(self._engine, job).split()
        title = cancel_prompts.job_title(job)
        if len(shown) != len(current) or any(
            not then.isdecimal() or int(now) > int(then) + _CLOCK_SLACK_S
            for then, now in zip(shown, current, strict=True)
        ):
            self._refuse(
                caller, title, job.user, f"{title} has changed since it was shown. Ask again."
            )
        target = Target(queue.poller, job.id)
        ending = JobEnding(job.id, target, pending=job.state == "pending", abruptly=True)
        by_owner = job.user in caller.accounts
        return self._commit(
            *self._cancels.begin_on_job(
                ending,
                title,
                job.user,
                caller.name,
                self._context.clock(),
                by_owner=by_owner,
                asker=caller.reader,
            )
        )

    def overrule(self, cancel_id: str, caller: Caller, *, stop: bool) -> Reply:
        """Handle "Cancel now" (if `stop`) or "Call it off" on a cancel in progress."""
        if (cancel := self._cancels.get(cancel_id)) is None:
            raise CommandError("That cancel is over. Nothing was changed.")
        self._authorise(caller, cancel.title, cancel.owner, [cancel.run])
        changes = self._cancels.overrule(
            cancel, caller.name, self._context.clock(), stop=stop, asker=caller.reader
        )
        return self._commit(cancel, changes)

    def audit(self, caller: Caller) -> Card:
        """The audit log. Someone who is not an admin sees their own actions and their own runs."""
        accounts = None if caller.admin else caller.accounts
        entries = self._context.store.audit(accounts, _AUDIT_ROWS, caller.person)
        lines = [f"{time_of_day(e.time)}  {e.who}, on {e.title}: {e.what}" for e in entries]
        if not lines:
            return Card("No cancels yet, and no restarts or drains")
        return Card("Cancels, restarts and drains, newest first", lines=tuple(lines))

    def _offer(self, run: Run, caller: Caller) -> Reply:
        if run.before_gpus and run.job and run.ended_at is None:
            # A job's prompt is refused if a training has begun by the time that it is answered.
            return self.offer_job(run.job, caller)
        cancel = self._check(run, caller)
        return cancel_reply(cancel) if cancel else Reply(cancel_prompts.for_run(self._engine, run))

    def _check(self, run: Run, caller: Caller) -> Cancel | None:
        """Refuse unless the caller can cancel the run now. Returns any cancel already under way."""
        self._authorise(caller, run.title, run.user, [run.id])
        cancel = self._cancels.active_on(run.id)
        # A failed run cannot be cancelled, but the restart that it awaits can be called off.
        if cancel and (cancel.stage != "warning" or (cancel.restart and run.ended_at is not None)):
            return cancel
        if run.ended_at is not None:
            self._refuse(caller, run.title, run.user, f"{run.title} has already ended.")
        if not cancel_prompts.modes(self._engine, run):
            why = f"No collector or scheduler can stop {run.title} from here."
            self._refuse(caller, run.title, run.user, why)
        queue, _ = self._cluster.queues.find(run.job, run.parts[0].node)
        if is_in_workload(run) and queue and not queue.answering:
            why = f"Kubernetes is not answering, so {run.title} could not be kept stopped."
            self._refuse(caller, run.title, run.user, why)
        for node in planning.collector_nodes(run, self._cluster):
            if node not in self._context.collectors:
                why = f"{node} is unreachable, and all of {run.title} must stop at once."
                self._refuse(caller, run.title, run.user, why)
        return None

    def _job(self, typed: str) -> tuple[Queue | None, JobInfo | None]:
        # A publisher cannot end a job, and its queue must not hide the real job of the same id.
        nodes = self._cluster.nodes
        polled = (q for q in self._cluster.queues if nodes[q.poller].source != "publisher")
        found = ((queue, queue.jobs.get(typed)) for queue in polled)
        return next(((queue, job) for queue, job in found if job and not job.is_over), (None, None))

    def _checked_job(self, job_id: str, caller: Caller) -> tuple[Queue, JobInfo]:
        queue, job = self._job(job_id)
        if queue is None or job is None:
            raise CommandError(f"Job {job_id} is not in the queue. Nothing was changed.")
        # The deputy for one run may end its job only if that stops no other run.
        live = (run for run in self._cluster.runs.values() if run.ended_at is None)
        in_job = [run.id for run in live if (run.user, run.job) == (job.user, job.id)]
        self._authorise(caller, cancel_prompts.job_title(job), job.user, in_job or [None])
        return queue, job

    def _authorise(
        self, caller: Caller, title: str, owner: str | None, run_ids: Iterable[str | None]
    ) -> None:
        if not all(may_act(self._engine, caller, owner, each) for each in run_ids):
            self._refuse(caller, title, owner, not_allowed(caller, title, owner))
        if self._engine.config.alerts.shadow:
            self._refuse(caller, title, owner, "gpuward is in shadow mode, and cancels nothing.")

    def _refuse(self, caller: Caller, title: str, owner: str | None, why: str) -> NoReturn:
        """Record the refusal in the audit log, and raise it."""
        entry = AuditEntry(self._context.clock(), caller.name, f"was refused: {why}", title, owner)
        self._context.commit([entry])
        raise CommandError(f"{why} Nothing was changed.")

    def _commit(self, cancel: Cancel, changes: list[CancelChange]) -> Reply:
        self._context.commit(changes)
        return cancel_reply(cancel)


def cancel_reply(cancel: Cancel) -> Reply:
    """A cancel's current report, as the reply to a command."""
    done_badly = cancel.stage == "done" and not cancel.succeeded
    return Reply(card_of(cancel), failed=done_badly or cancel.needs_decision, cancel=cancel.id)
