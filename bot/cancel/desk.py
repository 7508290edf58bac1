"""The cancels in progress, whether a click or a policy began them."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from bot.cancel import machine, ways
from bot.cancel.record import AuditEntry, Cancel, Dispatch, JobEnding, Mode, Policy, Result
from bot.cancel.report import notices, report
from bot.cards import Notice
from bot.config import CancelSettings
from bot.state.cluster import Cluster
from bot.state.run import Run
from collectors.requests import Answer
from collectors.units import DAY

CancelChange = Cancel | Notice | Dispatch | AuditEntry

# In these a run is left to itself, for as long as it takes.
_HANDS_OFF = ("warning", "preparing", "waiting", "asking")
_BEFORE_THE_END = (*_HANDS_OFF, "signalling", "saving")


class CancelDesk:
    def __init__(
        self, settings: CancelSettings, cluster: Cluster, stored: Iterable[Cancel], now: float
    ) -> None:
        self._timeout_s, self._cluster = settings.save_timeout, cluster
        self._all = {cancel.id: cancel for cancel in stored}
        self._active = {each.subject: each for each in self._all.values() if each.stage != "done"}
        for cancel in self._active.values():
            machine.resume(cancel, now)

    def get(self, cancel_id: str) -> Cancel | None:
        return self._all.get(cancel_id)

    def active_on(self, subject: str) -> Cancel | None:
        """`subject` is a run's id, or "job ID"."""
        return self._active.get(subject)

    def is_stopping(self, run: Run) -> bool:
        """Whether what happens to the run now is our own doing."""
        cancel = self._active.get(run.id) or self._active.get(f"job {run.job}")
        return cancel is not None and cancel.stage not in _HANDS_OFF

    def has_stopped(self, run: Run) -> bool:
        ours = (each for each in self._all.values() if each.subject in (run.id, f"job {run.job}"))
        done = (each for each in ours if each.result == "stopped" and each.asked_at > run.started)
        told_to = (
            (cancel := self._active.get(run.id)) and cancel.signalled and run.outcome != "failed"
        )
        return bool(self.is_stopping(run) or told_to or any(done))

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
    ) -> tuple[Cancel, list[CancelChange]]:
        cancel = Cancel(uuid.uuid4().hex, run.id, run.title, run.user, by, by_owner, mode, now)
        cancel.policy = policy
        self._aim(cancel, run)
        cancel.job = None if alone else cancel.job
        if policy:
            cancel.stage = "warning"
        else:
            machine.start(cancel, now)
        return cancel, self._open(cancel, now)

    def begin_on_job(
        self, job: JobEnding, title: str, owner: str, by: str, now: float, *, by_owner: bool
    ) -> tuple[Cancel, list[CancelChange]]:
        cancel = Cancel(uuid.uuid4().hex, None, title, owner, by, by_owner, "now", now, job=job)
        machine.start(cancel, now)
        return cancel, self._open(cancel, now)

    def proceed(self, cancel: Cancel, run: Run, now: float) -> list[CancelChange]:
        """A policy's grace is over."""
        self._aim(cancel, run)
        return self._step(cancel, now, partial(machine.start, cancel, now))

    def conclude(
        self, cancel: Cancel, result: Result, reason: str, now: float
    ) -> list[CancelChange]:
        return self._step(cancel, now, partial(machine.finish, cancel, result, reason))

    def overrule(self, cancel: Cancel, by: str, now: float, *, stop: bool) -> list[CancelChange]:
        """Give up on the save, or else call it off. Too late for either, nothing happens."""

        def move() -> None:
            cancel.overruled_by = by
            machine.stop_now(cancel, now) if stop else machine.finish(cancel, "called_off")

        if not cancel.can_be_overruled:
            return []
        what = "chose to stop it now" if stop else "called the cancel off"
        return [
            AuditEntry(now, by, what, cancel.title, cancel.owner),
            *self._step(cancel, now, move),
        ]

    def note_answer(self, answer: Answer, now: float) -> Iterator[CancelChange]:
        for cancel in list(self._active.values()):
            if any(target.request == answer.id for target in cancel.asked):
                move = partial(machine.note_answer, cancel, answer, now, self._timeout_s)
                yield from self._step(cancel, now, move)

    def tick(self, now: float) -> Iterator[CancelChange]:
        for cancel in list(self._active.values()):
            run = self._cluster.runs.get(cancel.run or "")
            if cancel.stage in ("warning", "waiting") and (run is None or run.ended_at is not None):
                yield from self.conclude(cancel, "called_off", "it ended by itself first", now)
            elif cancel.stage != "warning":
                move = partial(machine.check_deadline, cancel, now, self._timeout_s)
                yield from self._step(cancel, now, move)

    def prune(self, now: float) -> None:
        kept = (c for c in self._all.values() if c.stage != "done" or now - c.asked_at < DAY)
        self._all = {cancel.id: cancel for cancel in kept}

    def _aim(self, cancel: Cancel, run: Run) -> None:
        cluster = self._cluster
        cancel.targets, cancel.job = ways.targets(run, cluster), ways.job_ending(run, cluster)
        cancel.sample_s = max(cluster.nodes[name].interval_s or 0 for name in run.nodes)
        cancel.next_save_at = ways.next_save_at(run)

    def _open(self, cancel: Cancel, now: float) -> list[CancelChange]:
        self._all[cancel.id] = self._active[cancel.subject] = cancel
        what = f"{'warned of' if cancel.policy else 'asked for'} “{ways.LABELS[cancel.mode]}”"
        entry = AuditEntry(now, cancel.by, what, cancel.title, cancel.owner)
        return [cancel, entry, *notices(cancel), *self._requests(cancel, now)]

    def _step(self, cancel: Cancel, now: float, move: Callable[[], object]) -> list[CancelChange]:
        stage, card, run = cancel.stage, report(cancel), self._cluster.runs.get(cancel.run or "")
        # A training that joined the job meanwhile was in nobody's confirmation.
        if (
            run
            and run.ended_at is None
            and stage in _BEFORE_THE_END
            and ways.siblings(run, self._cluster)
        ):
            if cancel.job and cancel.job.abruptly:
                move = partial(
                    machine.finish, cancel, "refused", "another training has joined its job"
                )
            cancel.job = None
        move()
        changes: list[CancelChange] = []
        if cancel.stage != stage and run:
            cancel.step = run.training.steps_since(None)
        if cancel.stage == "done" and stage != "done":
            del self._active[cancel.subject]
            kept = f": {cancel.saved.path}" if cancel.saved else ""
            outcome = report(cancel).title + kept
            changes.append(AuditEntry(now, "gpuward", outcome, cancel.title, cancel.owner))
            changes += machine.parting_requests(cancel, stage, now)
        if report(cancel) != card or cancel.stage != stage:
            changes += [cancel, *notices(cancel)]
        return [*changes, *self._requests(cancel, now)]

    def _requests(self, cancel: Cancel, now: float) -> list[Dispatch]:
        return machine.due_requests(cancel, now, partial(ways.others_dirs, self._cluster))
