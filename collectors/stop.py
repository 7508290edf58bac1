"""The node's side of a cancel. It signals only processes that it has itself tied to the run."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from collectors.checkpoints.resume import resume_hint
from collectors.checkpoints.scan import Checkpoint, CheckpointScanner
from collectors.host.files import printable
from collectors.host.lanes import Lane, in_thread
from collectors.host.owners import Owner
from collectors.host.processes import (
    ProcessId,
    descendants,
    live_stat,
    may_signal,
    read_process,
    send_signal,
)
from collectors.pauses import Pauses
from collectors.plans import Plan, Plans
from collectors.requests import RefusedError, SavedCheckpoint, StopStatus
from collectors.runs.clues import Subject
from collectors.runs.commands import rank_number
from collectors.runs.local import LocalRun, sigterm_effect
from collectors.runs.locate import ProcessSubject
from collectors.runs.scripts import calling_script, job_scripts
from collectors.runs.view import View
from collectors.units import DAY

log = logging.getLogger(__name__)

_KEEP_PLANS_S = 30 * DAY
_CLOCK_SLACK_S = 5  # a file server keeps its own time


class Stopper:
    def __init__(self, folder: Path) -> None:
        self._plans = Plans(folder)
        self._readers: dict[str, tuple[Lane, CheckpointScanner]] = {}
        self.pauses = Pauses()
        for plan in self._plans.on_disk():
            self.pauses.inherit(plan.job_scripts if plan.paused else ())

    async def prepare(
        self, key: str, run: Subject | None, view: View, step: int | None, *, for_sigterm: bool
    ) -> None:
        if key in self._plans:
            return
        if run is None:
            raise RefusedError("it has already ended")
        plan = Plan(owner=run.owner, at=time.time()).seeing(view)
        if isinstance(run, ProcessSubject):  # otherwise only its scheduler can stop it
            plan = await in_thread(partial(_freeze, plan, run.run, for_sigterm=for_sigterm))
        existing = await self._checkpoints(key, plan)
        # A save that is under way counts as new once it completes.
        old = {
            str(each.path): each.written
            for each in existing
            if each.complete or each.settling or each.abandoned
        }
        # By both measures, since a log and a checkpoint may count steps differently.
        saved = [each.step for each in existing if each.complete and each.written >= run.started]
        passed = min(step or 0, (saved[-1] or 0) + 1) if saved else 0
        self._plans.put(key, plan.model_copy(update={"already_there": old, "passed_step": passed}))
        self._forget_old_plans()

    def set_script_paused(self, key: str, *, paused: bool) -> None:
        plan = self._plans.get(key)
        if plan.job_scripts and paused != plan.paused:
            self._plans.put(key, plan.model_copy(update={"paused": paused}))
        (self.pauses.pause if paused else self.pauses.resume)(plan.job_scripts)

    async def signal(self, key: str, delay_s: float = 0) -> None:
        moment = time.monotonic() + delay_s
        plan = self._plans.get(key)
        if plan.signalled:
            return
        # Recorded first: a second SIGTERM would start a second save, or kill the first.
        self._plans.put(key, plan.model_copy(update={"signalled": True}), revoking=True)
        if delay_s:
            await asyncio.sleep(moment - time.monotonic())
        send_signal(plan.ranks, signal.SIGTERM)
        log.info("Sent SIGTERM to %s.", ", ".join(str(rank.pid) for rank in plan.ranks))

    async def end(self, key: str) -> None:
        plan = self._plans.get(key)
        living = await in_thread(lambda: _family(plan.family, plan.owner))
        if set(living) - set(plan.family):
            self._plans.put(key, plan.model_copy(update={"family": living}))
        # SIGTERM could start a save that is then cut short. The launcher goes first, or it would
        # restart its ranks.
        send_signal(living, signal.SIGKILL)
        # It waits while they are paused. scancel wakes them a moment before it sends its own.
        send_signal(plan.job_scripts if plan.paused else (), signal.SIGTERM)

    async def status(self, key: str, view: View, on_gpus: Collection[int] | None) -> StopStatus:
        plan = self._plans.get(key)
        if (wider := plan.seeing(view)) != plan:
            self._plans.put(key, plan := wider)
        # Counted before the files are read, so that ranks seen gone have nothing more to write.
        ranks_alive = sum(live_stat(each) is not None for each in plan.ranks)
        processes_alive = sum(live_stat(each) is not None for each in plan.family)
        found = [each for each in await self._checkpoints(key, plan) if not _is_copy(each, plan)]
        good = [each for each in found if _is_whole(each, plan)]
        fresh = [each for each in good if _is_new(each, plan)]
        last_good = _best(fresh or good)
        named = last_good and _named(last_good, view)
        return StopStatus(
            ranks_alive=ranks_alive,
            processes_alive=processes_alive,
            gpus_held=None if on_gpus is None else any(p.pid in on_gpus for p in plan.family),
            saved=named if fresh else None,
            last_good=named,
            unfinished=[
                printable(each.path)
                for each in found
                if each not in good and (last_good is None or _order(each) > _order(last_good))
            ],
            growing=any(not each.complete and not each.abandoned for each in found),
            settling=any(each.settling and _is_new(each, plan) for each in found),
            written=repr([(each.size_bytes, each.written) for each in found]),
            script_pid=plan.script.pid if plan.script and live_stat(plan.script) else None,
            folder_in_doubt=view.own_saves is not None,
        )

    async def _checkpoints(self, key: str, plan: Plan) -> list[Checkpoint]:
        if key not in self._readers:
            self._readers[key] = (Lane(plan.owner), CheckpointScanner())
        lane, scanner = self._readers[key]
        folders, foreign = map(Path, plan.output_dirs), map(Path, plan.foreign_dirs)
        return await lane.run(lambda: scanner.scan(folders, without=foreign, only=plan.owns))

    def _forget_old_plans(self) -> None:
        self._plans.forget_before(time.time() - _KEEP_PLANS_S)
        self._readers = {key: each for key, each in self._readers.items() if key in self._plans}


def _freeze(plan: Plan, run: LocalRun, *, for_sigterm: bool) -> Plan:
    stats = [stat for rank in run.ranks if (stat := live_stat(rank.id))]
    family = _family(run.processes, run.owner)
    if not family:
        raise RefusedError("it has already ended")
    if not all(map(may_signal, run.processes)):
        raise RefusedError(f"gpuward may not signal {run.user}'s processes; run it as root")
    if for_sigterm and (not stats or sigterm_effect(run, stats) == "dies"):
        raise RefusedError("it does not catch SIGTERM now, so it would die without saving")
    numbers = (rank_number(rank) for rank in run.ranks)
    script = calling_script(run.root)
    frozen = {
        "ranks": [stat.id for stat in stats],
        "rank_numbers": frozenset(number for number in numbers if number is not None),
        "family": family,
        "script": script and script.id,
        "job_scripts": [each.id for each in job_scripts(run.root)],
    }
    return plan.model_copy(update=frozen)


def _family(known: Sequence[ProcessId], owner: Owner) -> list[ProcessId]:
    """Those still alive, and their descendants that are the owner's."""
    living = [each for each in known if live_stat(each)]
    below = (stat.id for each in living for stat in descendants(each.pid, without={os.getpid()}))
    owned = (each for each in below if (p := read_process(each.pid)) and p.uid == owner.uid)
    return list(dict.fromkeys([*living, *owned]))


def _is_new(checkpoint: Checkpoint, plan: Plan) -> bool:
    if (written := plan.already_there.get(str(checkpoint.path))) is not None:
        return written != checkpoint.written
    return checkpoint.written >= plan.at - _CLOCK_SLACK_S


def _is_copy(checkpoint: Checkpoint, plan: Plan) -> bool:
    appeared = str(checkpoint.path) not in plan.already_there and _is_new(checkpoint, plan)
    return appeared and checkpoint.step is not None and checkpoint.step < plan.passed_step


def _is_whole(checkpoint: Checkpoint, plan: Plan) -> bool:
    """Ranks that stop at different steps leave their files in different folders."""
    has_every_rank = not checkpoint.ranks or plan.rank_numbers <= checkpoint.ranks
    return checkpoint.complete and (has_every_rank or not _is_new(checkpoint, plan))


def _order(checkpoint: Checkpoint) -> tuple[bool, bool, float]:
    # Weights that are exported after a checkpoint cannot be resumed from.
    return not checkpoint.weights_only, checkpoint.step is not None, checkpoint.written


def _best(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    return max(checkpoints, key=_order, default=None)


def _named(checkpoint: Checkpoint, view: View) -> SavedCheckpoint:
    # A loop with the hook may write a state file that looks like the Trainer's.
    hint = None if view.trainer == "hook" else resume_hint(checkpoint)
    return SavedCheckpoint(
        path=printable(checkpoint.path), step=checkpoint.step, resume=hint and printable(hint)
    )
