"""Charges each node's time to its accounts, and settles a run's time when the run saves or ends.

The time between two samples of a node is charged as the earlier sample showed it. Every GPU's
second goes to exactly one use, and later findings only move it to another.
"""

import math
from collections.abc import Iterator

from bot.accounting.ended_run import EndedRun, record_of
from bot.accounting.uses import Share, shares_of
from bot.rules.base import EvalContext, Verdict
from bot.rules.stall import Stall
from bot.state.cluster import Cluster
from bot.state.gpu_time import Account, Charge, Mix, Stretch, add_to
from bot.state.node import Node
from bot.state.run import Part, Run
from collectors.common.units import DAY, HOUR, MINUTE

_MAX_UNSETTLED_S = 14 * DAY  # older work stays counted as work, even if its run then fails
_MAX_GAP_S = 30 * DAY  # a longer gap between two samples is more likely a wrong clock
_MAX_START_UP_S = HOUR  # a run that begins to work later than this was holding its GPUs idle
# While a hung run is being stopped, its last samples may not look like a hang.
_STOPPING_S = 2 * MINUTE


class Accountant:
    """Keeps a cluster's accounts. It takes `stall`'s view of what a hang is, even with no alert."""

    def __init__(self, cluster: Cluster, stall: Stall) -> None:
        self._cluster, self._meter, self._stall = cluster, cluster.meter, stall
        self._records: list[EndedRun] = []
        cluster.hooks.before_sample = self._before_sample
        cluster.hooks.before_part_ends = self._before_part_ends
        cluster.hooks.ending_skipped = self._ending_skipped

    def close(self, run: Run) -> Iterator[EndedRun]:
        """Settle the time of a run whose outcome is final, and yield its record."""
        accounts = list(self._accounts_of(run))
        last_moments = (run.ended_at or 0) - _STOPPING_S
        was_hung = run.outcome != "finished" and any(
            _hung_at_end(account.stretches, last_moments) for _, _, account in accounts
        )
        for node, key, account in accounts:
            account.user, account.run_started, account.run_title = run.user, run.started, run.title
            self._settle_saved(node, account, run)
            if _is_training(run) and run.outcome == "failed" and not run.rhythm.started:
                _mark_start_up(account, run, run.ended_at or 0)
            if _is_training(run) and (was_hung or _loses_work(run)):
                account.relabel("working", "lost")
            self._meter.settle(node, account, math.inf)
            add_to(run.tally.gpu_s, account.settled_s)
            held = {*run.tally.gpus.get(node.name, ()), *account.indexes}
            run.tally.gpus[node.name] = sorted(held)
            del node.accounts[key]
        if not self._was_handed_over(run):
            yield record_of(run, was_hung=was_hung)

    def take_records(self) -> list[EndedRun]:
        """Return the records of the runs that were replaced while their outcome was awaited."""
        records, self._records = self._records, []
        return records

    def forgive(self, run: Run) -> None:
        """Stop counting the run's latest hang as one, because its owner says that it is normal."""
        for _, _, account in self._accounts_of(run):
            account.unmark_hung()

    def pending(self, now: float) -> list[Charge]:
        """Return all time that has not been stored, including that of nodes which are silent."""
        charges = list(self._meter.pending())
        for node in self._cluster.nodes.values():
            start = node.accounted_at
            if start is not None and now - start > self._cluster.max_silence_s(node):
                start = max(start, now - _MAX_GAP_S)
                charges += (
                    Charge(node.name, gpu.name, None, start, now, {"not_observed": 1.0})
                    for gpu in node.gpus
                )
        return charges

    # The cluster's hooks

    def _before_sample(self, node: Node, time: float) -> None:
        start = node.accounted_at
        if start is None:
            node.accounted_at = time
        elif time > start and self._was_observed(node, start, time):
            self._charge(node, start, time, shares_of(self._cluster, node))
        elif time > start:
            shares: list[Share] = [(gpu, None, None, "not_observed", 1.0) for gpu in node.gpus]
            self._charge(node, max(start, time - _MAX_GAP_S), time, shares)
        node.just_vacated = False

    def _before_part_ends(self, run: Run, part: Part, time: float) -> None:
        node = self._cluster.nodes[part.node]
        start = node.accounted_at
        if start is not None and run.summary.on(node.name).uses:
            if time > start and self._was_observed(node, start, time):
                self._charge(node, start, time, shares_of(self._cluster, node))
            node.just_vacated = True

    def _ending_skipped(self, run: Run) -> None:
        self._records += self.close(run)

    # Charging

    def _was_observed(self, node: Node, start: float, end: float) -> bool:
        # A publisher may claim any interval.
        max_gap_s = min(self._cluster.max_silence_s(node), DAY)
        return node.sampled_s is not None and end - start <= max_gap_s

    def _charge(self, node: Node, start: float, end: float, shares: list[Share]) -> None:
        if start // HOUR != end // HOUR:
            self._settle_hourly(node, end)
        groups: dict[tuple[str, str, str], tuple[Run | None, Mix, list[int]]] = {}
        holder = None
        for gpu, run, user, use, fraction in shares:
            before = holder
            holder = ("run", run.id, gpu.name) if run else ("user", user or "", gpu.name)
            if holder != before:
                _, gpus, indexes = groups.setdefault(holder, (run, {}, []))
            gpus[use] = gpus.get(use, 0.0) + fraction
            indexes.append(gpu.index)
        for (kind, name, model), (run, gpus, indexes) in groups.items():
            key = f"{kind}\n{name}\n{model}"
            if (account := node.accounts.get(key)) is None:
                account = node.accounts[key] = Account(model)
            if run:
                self._charge_run(node, account, run, Stretch(start, end, gpus))
                if indexes != account.indexes:
                    account.indexes = sorted({*indexes, *account.indexes})
            else:
                account.user = name or None
                account.extend(start, end, gpus)
            while not account.shrink():
                self._meter.settle(node, account, account.stretches[0].end)
        node.accounted_at = end

    def _charge_run(self, node: Node, account: Account, run: Run, new: Stretch) -> None:
        account.run, account.user, account.run_started = run.id, run.user, run.started
        stage = 2 if run.rhythm.has_progressed else int(run.rhythm.has_worked)
        hung_s = self._stall.stalled_for_s(run)
        hung = hung_s > 0 or (account.is_hung and not self._has_recovered(run, new.end))
        account.extend(new.start, new.end, new.gpus, hung=hung)
        if hung:
            account.run_title = run.title
            account.mark_hung(hung_s)
        if stage > account.stage:
            account.stage = stage
            if _is_training(run):
                _mark_start_up(account, run, new.end)
        self._settle_saved(node, account, run)

    def _has_recovered(self, run: Run, now: float) -> bool:
        at = EvalContext(self._cluster, now, firing=True)
        return self._stall.judge(run, at).verdict is Verdict.CLEAR

    # Settling

    def _settle_saved(self, node: Node, account: Account, run: Run) -> None:
        save = run.training.last_save
        if save and account.stretches and save.at > account.stretches[0].start:
            self._meter.settle(node, account, save.at)

    def _settle_hourly(self, node: Node, now: float) -> None:
        """Settle the time that no later event can change, and drop the accounts that are over."""
        for key, account in list(node.accounts.items()):
            run = self._cluster.runs.get(account.run or "")
            can_change = run and _is_training(run)
            self._meter.settle(node, account, now - _MAX_UNSETTLED_S if can_change else math.inf)
            if run is None:
                del node.accounts[key]

    def _accounts_of(self, run: Run) -> Iterator[tuple[Node, str, Account]]:
        for name in run.nodes:
            if node := self._cluster.nodes.get(name):
                for key, account in node.accounts.items():
                    if account.run == run.id:
                        yield node, key, account

    def _was_handed_over(self, run: Run) -> bool:
        """Whether a login node followed the run only until its own node's collector connected."""
        if not (run.quiet and run.outcome in ("unknown", "finished")):
            return False
        _, job = self._cluster.queues.find(run.job, run.parts[0].node)
        if job is None or job.is_over or not all(part.from_afar for part in run.parts):
            return False
        nodes = (self._cluster.nodes.get(name) for name in job.gpus)
        return any(node and node.source == "collector" for node in nodes)


def _is_training(run: Run) -> bool:
    return not (run.interactive or run.model_server)


def _loses_work(run: Run) -> bool:
    """Whether the way in which the run ended means that its unsaved work must be done again."""
    if run.outcome == "finished":
        return False
    was_interrupted = run.requeued or run.stopped_by in ("restart", "preempted")
    was_put_down = run.stopped_by == "gpuward" and run.error is not None
    return run.outcome == "failed" or was_interrupted or was_put_down


def _hung_at_end(stretches: list[Stretch], last_moments: float) -> bool:
    """Whether the run's time ends with a hang, or with one and then a moment without work."""
    for stretch in reversed(stretches):
        if stretch.hung:
            return True
        if stretch.start < last_moments or "working" in stretch.gpus:
            return False
    return False


def _mark_start_up(account: Account, run: Run, now: float) -> None:
    if now - run.started <= _MAX_START_UP_S:
        account.relabel("held_idle", "starting_and_saving")
