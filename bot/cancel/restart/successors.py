"""Links each restart to the run that it has started."""

from collections.abc import Iterable

from bot.cancel.record import Cancel
from bot.state.cluster import Cluster
from bot.state.joining import is_published
from bot.state.run import Run
from collectors.events import RunEvent

_CLOCK_SLACK_S = 2.0  # between the bot's clock and a run's start time


class Successors:
    """The restarts of the last day, by the key under which their new runs will be found."""

    def __init__(self, cluster: Cluster, cancels: Iterable[Cancel]) -> None:
        self._cluster = cluster
        self._by_key: dict[str, Cancel] = {}
        self._by_old_run: dict[str | None, Cancel] = {}
        for cancel in sorted(cancels, key=lambda each: each.asked_at):
            if cancel.restart and (cancel.stage != "done" or cancel.restart.started_at):
                self.expect(cancel)

    def expect(self, cancel: Cancel) -> None:
        """Look out for the run that this restart will start. A requeued job keeps its id."""
        self._by_key[f"job {cancel.job.id}" if cancel.job else cancel.id] = cancel
        self._by_old_run[cancel.run] = cancel

    def link(self, event: RunEvent) -> Cancel | None:
        """If the event describes a restart's new run for the first time, return that restart."""
        if not self._by_key or event.before_gpus or not (event.restart or event.job):
            return None
        run = self._cluster.run_of(event.run)
        if run is None or is_published(run, self._cluster.nodes):
            return None
        cancel = self._by_key.get(f"job {run.job}" if run.job else event.restart or "")
        restart = cancel.restart if cancel else None
        if not (cancel and restart and restart.started_at) or restart.successor:
            return None
        is_new = run.id != cancel.run and run.started > restart.started_at - _CLOCK_SLACK_S
        if not is_new or run.user != cancel.owner:
            return None
        restart.successor = run.id
        run.restarts, run.restarts_without_save = restart.number, restart.without_save
        run.resumed_step = cancel.saved.step if cancel.saved else restart.checkpoint_step
        return cancel

    def has_been_restarted(self, run: Run) -> bool:
        """Whether a restart has already started this run again."""
        cancel = self._by_old_run.get(run.id)
        return bool(cancel and cancel.restart and cancel.restart.relaunch)

    def stopped_by(self, run: Run) -> Cancel | None:
        """The restart that started this run, if its collector killed it for not resuming.

        The run's end may arrive just before that verdict. The restart's message reports any other
        SIGKILL during its verification, so nothing goes unsaid.
        """
        if not run.restarts or run.job:
            return None
        was_killed = run.signal == "SIGKILL" and not (run.error and run.error.kind == "host_oom")
        for cancel in self._by_key.values():
            if cancel.restart and cancel.restart.successor == run.id:
                is_pending = cancel.stage != "done" and (was_killed or run.outcome == "unknown")
                return cancel if is_pending or cancel.restart.outcome == "from_start" else None
        return None
