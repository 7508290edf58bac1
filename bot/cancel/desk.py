"""The cancels in progress."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from bot.cancel import machine
from bot.cancel.record import Cancel, Dispatch, Mode, Target
from bot.cancel.report import notices, report
from bot.cards import Notice
from bot.config import CancelSettings
from bot.state.cluster import Cluster
from bot.state.run import Run
from collectors.requests import Answer
from collectors.units import HOUR

CancelChange = Cancel | Notice | Dispatch

_KEEP_DONE_S = 24 * HOUR


class CancelDesk:
    def __init__(
        self, settings: CancelSettings, cluster: Cluster, stored: Iterable[Cancel]
    ) -> None:
        self._settings, self._cluster = settings, cluster
        self._all = {cancel.id: cancel for cancel in stored}
        self._active = {each.run: each for each in self._all.values() if each.stage != "done"}
        for cancel in self._active.values():
            for target in cancel.targets:
                target.ask_at = 0  # whatever was in flight is lost

    def get(self, cancel_id: str) -> Cancel | None:
        return self._all.get(cancel_id)

    def active_on(self, run: Run) -> Cancel | None:
        return self._active.get(run.id)

    def is_stopping(self, run: Run) -> bool:
        """Whether what happens to the run now is our own doing."""
        cancel = self._active.get(run.id)
        return cancel is not None and cancel.stage not in ("preparing", "waiting")

    def has_stopped(self, run: Run) -> bool:
        done = (each for each in self._all.values() if each.run == run.id)
        return self.is_stopping(run) or any(c.signalled or c.result == "stopped" for c in done)

    def begin(
        self, run: Run, mode: Mode, by: str, *, by_owner: bool, now: float
    ) -> tuple[Cancel, list[CancelChange]]:
        targets = [Target(part.node, part.id) for part in run.live_parts]
        sample_s = max(self._cluster.nodes[each.node].interval_s or 0 for each in targets)
        cancel = Cancel(
            uuid.uuid4().hex, run.id, run.title, run.user, by, by_owner, mode, now, targets
        )
        cancel.sample_s = sample_s
        machine.start(cancel, now)
        self._all[cancel.id] = self._active[run.id] = cancel
        return cancel, [cancel, *notices(cancel), *machine.due_requests(cancel, now)]

    def stop_now(self, cancel: Cancel, now: float) -> list[CancelChange]:
        return list(self._step(cancel, now, lambda: machine.stop_now(cancel, now)))

    def call_off(self, cancel: Cancel, now: float) -> list[CancelChange]:
        return list(self._step(cancel, now, lambda: machine.call_off(cancel)))

    def note_answer(self, answer: Answer, now: float) -> Iterator[CancelChange]:
        for cancel in list(self._active.values()):
            if any(target.request == answer.id for target in cancel.targets):
                yield from self._step(
                    cancel, now, partial(machine.note_answer, cancel, answer, now, self._settings)
                )

    def tick(self, now: float) -> Iterator[CancelChange]:
        for cancel in list(self._active.values()):
            yield from self._step(
                cancel, now, partial(machine.check_deadline, cancel, now, self._settings)
            )

    def prune(self, now: float) -> None:
        self._all = {
            key: cancel
            for key, cancel in self._all.items()
            if cancel.stage != "done" or now - cancel.asked_at < _KEEP_DONE_S
        }

    def _step(
        self, cancel: Cancel, now: float, move: Callable[[], object]
    ) -> Iterator[CancelChange]:
        stage, card = cancel.stage, report(cancel)
        move()
        if cancel.stage != stage and (run := self._cluster.runs.get(cancel.run)):
            cancel.step = run.training.steps_since(None)
        if cancel.stage == "done":
            self._active.pop(cancel.run, None)
        if report(cancel) != card:
            yield cancel
            yield from notices(cancel)
        elif cancel.stage != stage:
            yield cancel
        yield from machine.due_requests(cancel, now)
