"""Holds the cancels in progress, and turns each of their steps into changes to store."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from bot.cancel import machine, planning
from bot.cancel import report as cancel_report
from bot.cancel.awaited import AwaitedAnswers
from bot.cancel.record import AuditEntry, Cancel, Dispatch, JobEnding, Mode, Policy, Result, Target
from bot.cancel.restart import machine as restart_machine
from bot.cancel.restart import planning as restart_planning
from bot.cancel.restart import report as restart_report
from bot.cancel.restart.record import Restart
from bot.cancel.restart.successors import Successors
from bot.config import CancelSettings
from bot.state.cluster import Cluster
from bot.state.run import Run
from bot.text.cards import CANCELS, Card, Notice
from collectors.common.units import DAY
from collectors.requests import Answer

CancelChange = Cancel | Notice | Dispatch | AuditEntry

# In these stages gpuward is not acting on the run. They can last for hours, so rules still apply.
_PASSIVE_STAGES = ("checking", "warning", "preparing", "waiting", "asking")
_STAGES_BEFORE_KILL = (*_PASSIVE_STAGES, "signalling", "saving")
# The details of a cancel on many nodes can change with every answer, and each edit stores it whole.
_MANY_TARGETS, _EDIT_EVERY_S = 16, 5.0


class CancelManager:
    """The cancels and restarts in progress and those of the last day, whoever began them."""

    def __init__(
        self, settings: CancelSettings, cluster: Cluster, stored: Iterable[Cancel], now: float
    ) -> None:
        self._timeout_s, self._cluster = settings.save_timeout, cluster
        self._all = {cancel.id: cancel for cancel in stored}
        self._active = {each.subject: each for each in self._all.values() if each.stage != "done"}
        self._awaited = AwaitedAnswers()
        # By the id of a cancel in progress: what its message shows, and since when.
        self._shown: dict[str, tuple[Card, float]] = {}
        for cancel in self._active.values():
            machine.resume(cancel, now)
        self.successors = Successors(cluster, self._all.values())

    def get(self, cancel_id: str) -> Cancel | None:
        return self._all.get(cancel_id)

    def active_on(self, subject: str) -> Cancel | None:
        """The cancel in progress for a run's id, or for "job ID"."""
        return self._active.get(subject)

    def is_stopping(self, run: Run) -> bool:
        """Whether a cancel is acting on the run now, so that a pause or an error is expected."""
        cancel = self._active.get(run.id) or self._active.get(f"job {run.job}")
        return cancel is not None and cancel.stage not in _PASSIVE_STAGES

    def has_stopped(self, run: Run) -> bool:
        """Whether a cancel is the reason that this run ended."""
        return self.stopped_by(run) is not None

    def stopped_by(self, run: Run) -> Cancel | None:
        """The cancel or restart that is the reason why this run ended, if any is."""
        about_run = (c for c in self._all.values() if c.subject in (run.id, f"job {run.job}"))
        for cancel in about_run:
            if cancel.restart and not cancel.targets:
                continue  # the run had failed already
            if cancel.stage == "done":
                if cancel.result == "stopped" and cancel.asked_at > run.started:
                    return cancel
            elif cancel.stage not in _PASSIVE_STAGES or (
                cancel.signalled and run.outcome != "failed"
            ):
                return cancel
        return self.successors.stopped_by(run)

    def restart_warnings(self) -> list[Cancel]:
        """The restarts that are in a policy's grace period."""
        return [each for each in self._active.values() if each.restart and each.stage == "warning"]

    def begin(
        self,
        run: Run,
        mode: Mode,
        by: str,
        now: float,
        *,
        by_owner: bool,
        policy: Policy | None = None,
        alone: bool = False,
        asker: str | None = None,
    ) -> tuple[Cancel, list[CancelChange]]:
        """Start to cancel a run. A `policy` begins with a warning. If `alone`, its job is kept."""
        cancel = Cancel(uuid.uuid4().hex, run.id, run.title, run.user, by, by_owner, mode, now)
        cancel.policy, cancel.asker = policy, asker
        self._plan(cancel, run)
        if alone:
            cancel.job = None
        if policy:
            cancel.stage = "warning"
        else:
            others = planning.dependants(run, self._cluster)
            cancel.takes_along = [part.id for other in others for part in other.parts]
            machine.start(cancel, now)
        return cancel, self._open(cancel, now)

    def begin_restart(
        self,
        run: Run,
        restart: Restart,
        mode: Mode,
        by: str,
        now: float,
        *,
        by_owner: bool,
        policy: Policy | None = None,
        refusal: str | None = None,
        asker: str | None = None,
    ) -> tuple[Cancel, list[CancelChange]]:
        """Start to restart a run. With a `refusal`, only record and report that."""
        cancel = Cancel(uuid.uuid4().hex, run.id, run.title, run.user, by, by_owner, mode, now)
        cancel.policy, cancel.restart, cancel.asker = policy, restart, asker
        self._plan(cancel, run)
        if refusal:
            self._all[cancel.id] = self._active[cancel.subject] = cancel
            return cancel, self.conclude(cancel, "refused", refusal, now)
        restart_machine.start(cancel, now)
        self.successors.expect(cancel)
        return cancel, self._open(cancel, now)

    def begin_on_job(
        self,
        job: JobEnding,
        title: str,
        owner: str,
        by: str,
        now: float,
        *,
        by_owner: bool,
        asker: str | None = None,
    ) -> tuple[Cancel, list[CancelChange]]:
        """Start to end a whole job through its scheduler, with no save."""
        cancel = Cancel(uuid.uuid4().hex, None, title, owner, by, by_owner, "now", now, job=job)
        cancel.asker = asker
        machine.start(cancel, now)
        return cancel, self._open(cancel, now)

    def proceed(self, cancel: Cancel, run: Run, now: float) -> list[CancelChange]:
        """Carry out a policy's cancel, now that its grace period is over."""
        self._plan(cancel, run)
        start = restart_machine.start if cancel.restart else machine.start
        return self._step(cancel, now, partial(start, cancel, now))

    def conclude(
        self, cancel: Cancel, result: Result, reason: str, now: float
    ) -> list[CancelChange]:
        """Finish a cancel with this result, whatever its stage."""
        return self._step(cancel, now, partial(machine.finish, cancel, result, reason))

    def overrule(
        self, cancel: Cancel, by: str, now: float, *, stop: bool, asker: str | None = None
    ) -> list[CancelChange]:
        """Stop the run now if `stop` is true; otherwise call off the cancel.

        Does nothing unless `cancel.can_be_overruled`.
        """

        def move() -> None:
            cancel.overruled_by, cancel.asker = by, cancel.asker or asker
            if cancel.stage == "freeing" and stop:
                restart_machine.start_again(cancel, now)
            elif cancel.stage == "freeing":
                restart_machine.finish(cancel, "not_started", f"{by} called the restart off")
            elif stop and cancel.restart and cancel.stage == "warning":
                if run := self._cluster.runs.get(cancel.run or ""):
                    self._plan(cancel, run)
                restart_machine.start(cancel, now)
            elif stop:
                machine.stop_now(cancel, now)
            else:
                machine.finish(cancel, "called_off")

        if not cancel.can_be_overruled:
            return []
        if cancel.restart:
            what = "chose to restart it now" if stop else "called the restart off"
        else:
            what = "chose to stop it now" if stop else "called the cancel off"
        return [
            AuditEntry(now, by, what, cancel.title, cancel.owner),
            *self._step(cancel, now, move),
        ]

    def note_answer(self, answer: Answer, now: float) -> Iterator[CancelChange]:
        """Pass a collector's answer to the cancel that is waiting for it."""
        if (awaited := self._awaited.take(answer.id)) is None:
            return
        cancel, target = awaited
        asks_all_nodes = cancel.asked is cancel.targets
        if asks_all_nodes and machine.is_routine(cancel, answer) and self._awaited.count(cancel):
            # A step reads every target, so only the round's last answer takes one.
            machine.record_answer(target, answer, now)
            return
        note = restart_machine.note_answer if cancel.restart else machine.note_answer
        yield from self._step(cancel, now, partial(note, cancel, answer, now, self._timeout_s))

    def tick(self, now: float) -> Iterator[CancelChange]:
        """Check each cancel's deadline, and issue the requests that are due."""
        for cancel in list(self._active.values()):
            run = self._cluster.runs.get(cancel.run or "")
            # A restart's policy may go on with a run that has ended.
            needs_run = ("waiting",) if cancel.restart else ("warning", "waiting")
            if cancel.stage in needs_run and (run is None or run.ended_at is not None):
                yield from self.conclude(cancel, "called_off", "it ended by itself first", now)
            elif cancel.stage != "warning":
                check = restart_machine.check_deadline if cancel.restart else machine.check_deadline
                yield from self._step(cancel, now, partial(check, cancel, now, self._timeout_s))

    def prune(self, now: float) -> None:
        kept = (c for c in self._all.values() if c.stage != "done" or now - c.asked_at < DAY)
        self._all = {cancel.id: cancel for cancel in kept}
        self.successors = Successors(self._cluster, self._all.values())

    def _plan(self, cancel: Cancel, run: Run) -> None:
        cluster = self._cluster
        cancel.targets, cancel.job = (
            planning.targets(run, cluster),
            planning.job_ending(run, cluster),
        )
        cancel.sample_s = max(cluster.nodes[name].interval_s or 0 for name in run.nodes)
        cancel.next_save_at = planning.next_save_at(run)
        cancel.save_gap_s = run.training.save_gap_s(run.started)
        cancel.has_saved = any(each.complete or each.earlier_at for each in run.training.saves)
        cancel.can_save = "save" in planning.modes(run, cluster, stuck=False)
        cancel.overwrites = planning.overwritten_checkpoint(run) is not None
        if cancel.restart:
            cancel.starter = restart_planning.starter(run)
            cancel.restart.ended_at = run.ended_at

    def _open(self, cancel: Cancel, now: float) -> list[CancelChange]:
        self._all[cancel.id] = self._active[cancel.subject] = cancel
        label = (restart_planning.LABELS if cancel.restart else planning.LABELS)[cancel.mode]
        what = f"{'warned of' if cancel.policy and not cancel.restart else 'asked for'} “{label}”"
        entry = AuditEntry(now, cancel.by, what, cancel.title, cancel.owner)
        self._shown[cancel.id] = card_of(cancel), now
        return [cancel, entry, *_notices(cancel), *self._requests(cancel, now)]

    def _step(self, cancel: Cancel, now: float, move: Callable[[], object]) -> list[CancelChange]:
        """Make one `move` of the state machine, and return what must be stored and sent."""
        stage, run = cancel.stage, self._cluster.runs.get(cancel.run or "")
        was_freezing = cancel.freezing
        if cancel.id not in self._shown:
            self._shown[cancel.id] = card_of(cancel), now
        # If another run has joined the job since the prompt, nobody has agreed to end that run.
        if (
            run
            and run.ended_at is None
            and stage in _STAGES_BEFORE_KILL
            and planning.siblings(run, self._cluster)
        ):
            if cancel.job and (cancel.job.abruptly or cancel.restart):
                move = partial(
                    machine.finish, cancel, "refused", "another training has joined its job"
                )
            cancel.job = None
        move()
        if cancel.restart:
            restart_machine.advance(cancel, stage, self._cluster, now)
            successor = cancel.restart.successor
            if (
                cancel.restart.outcome == "exited"
                and successor
                and self._was_asked_to_stop(successor)
            ):
                cancel.restart.outcome = "stopped_again"
        changes: list[CancelChange] = []
        if cancel.stage != stage and run:
            cancel.step = run.training.steps_since(None)
            cancel.overwrites = planning.overwritten_checkpoint(run) is not None
        if cancel.stage == "done" and stage != "done":
            del self._active[cancel.subject]
            detail = cancel.saved.path if cancel.saved else cancel.restart and cancel.reason
            outcome = card_of(cancel).title + (f": {detail}" if detail else "")
            changes.append(AuditEntry(now, "gpuward", outcome, cancel.title, cancel.owner))
            changes += machine.resume_script_requests(cancel, stage, now)
            if cancel.restart:
                changes += restart_machine.closing_requests(cancel, now)
                changes += self._stop_fresh_start(cancel, now)
        if cancel.stage != stage or self._needs_edit(cancel, now):
            self._shown[cancel.id] = card_of(cancel), now
            changes += [cancel, *_notices(cancel)]
        elif cancel.freezing != was_freezing:
            changes.append(cancel)  # a restarted bot must know that the run may be frozen
        if cancel.stage == "done":
            del self._shown[cancel.id]
        return [*changes, *self._requests(cancel, now)]

    def _needs_edit(self, cancel: Cancel, now: float) -> bool:
        """Whether the cancel's message is out of date, although its stage is the same."""
        shown, shown_at = self._shown[cancel.id]
        card = card_of(cancel)
        if len(cancel.targets) > _MANY_TARGETS and now - shown_at < _EDIT_EVERY_S:
            card = replace(card, lines=shown.lines)
        return card != shown

    def _was_asked_to_stop(self, run_id: str) -> bool:
        return any(each.run == run_id and each.statuses for each in self._all.values())

    def _stop_fresh_start(self, cancel: Cancel, now: float) -> list[CancelChange]:
        """End a job that has ignored its checkpoint. Outside a job, the collector has done so."""
        if restart_machine.restart_of(cancel).outcome != "from_start" or not (
            cancel.job and cancel.owner
        ):
            return []
        target = Target(cancel.job.target.node, cancel.job.id)
        job = JobEnding(cancel.job.id, target, abruptly=True)
        if f"job {job.id}" in self._active:
            return []
        title = f"job {job.id}"
        _, changes = self.begin_on_job(job, title, cancel.owner, "gpuward", now, by_owner=True)
        return changes

    def _requests(self, cancel: Cancel, now: float) -> list[Dispatch]:
        due = restart_machine.due_requests if cancel.restart else machine.due_requests
        requests = due(cancel, now, planning.OthersFolders(self._cluster))
        self._awaited.note(cancel)
        return requests


def card_of(cancel: Cancel) -> Card:
    """The current state of a cancel or a restart."""
    return restart_report.report(cancel) if cancel.restart else cancel_report.report(cancel)


def _notices(cancel: Cancel) -> list[Notice]:
    """The cancel's messages, marked with whom they must reach whatever their settings."""
    notices = restart_report.notices(cancel) if cancel.restart else cancel_report.notices(cancel)
    runs = (cancel.run,) if cancel.run else ()
    asker = cancel.asker or (cancel.owner if cancel.by_owner else None)
    urgent = _is_urgent(cancel)
    return [
        replace(notice, topic=CANCELS, runs=runs, urgent=urgent, asked_by=asker)
        for notice in notices
    ]


def _is_urgent(cancel: Cancel) -> bool:
    """Whether a policy is about to stop a live run, or the cancel cannot go on without a person."""
    if cancel.stage == "warning" and cancel.policy:
        has_ended = cancel.restart is not None and cancel.restart.ended_at is not None
        return not (cancel.policy.dry_run or has_ended)
    return cancel.needs_decision
