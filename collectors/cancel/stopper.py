"""Carries out the steps of a cancel on this node.

It signals only processes that this collector has itself tied to the run. No request names a pid.
"""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from collectors.cancel.container_hold import ContainerHolds
from collectors.cancel.plans import Plan, PlanStore
from collectors.cancel.reader import ReadProgress, SaveReader
from collectors.cancel.script_pause import ScriptPauses
from collectors.cancel.status import SaveReading, describe_saves
from collectors.common.units import DAY
from collectors.host.files import printable
from collectors.host.lanes import in_thread
from collectors.host.processes import ProcessId, live_stat, may_signal, send_signal
from collectors.requests import KillGuard, RefusedError, StopStatus
from collectors.run_files.locate import ProcessSource
from collectors.run_files.locations import RunSource
from collectors.run_files.view import RunFiles
from collectors.runs.commands import rank_number
from collectors.runs.family import family, foreign_branches, would_die_with
from collectors.runs.local import LocalRun, sigterm_effect
from collectors.runs.scripts import calling_script, container_scripts, job_scripts

log = logging.getLogger(__name__)

_KEEP_PLANS_S = 30 * DAY
_SCAN_BEFORE_SIGNAL_S = 2.0
_STOP_WAIT_S = 1.0  # for SIGSTOP to take effect, which waits for a write that is under way


class Stopper:
    """Stops runs, one step at a time. Each step is safe to repeat, and `key` names its plan."""

    def __init__(self, folder: Path) -> None:
        self._plans = PlanStore(folder)
        self._readers: dict[str, SaveReader] = {}
        self.pauses = ScriptPauses(file=folder / "paused")
        self.holds = ContainerHolds()
        for plan in self._plans.on_disk():
            self.pauses.inherit([*(plan.job_scripts if plan.paused else ()), *plan.frozen])

    async def prepare(
        self,
        key: str,
        run: RunSource | None,
        view: RunFiles,
        step: int | None,
        *,
        for_sigterm: bool,
        has_saved: bool = False,
    ) -> None:
        """Record the run's processes and existing checkpoints in a plan. This signals nothing.

        `run` is None if the run has ended, and `step` is the latest step in its log. Raises
        `RefusedError` if the run has ended, may not be signalled, or is to get SIGTERM
        (`for_sigterm`) and would die of it without saving.
        """
        if key in self._plans:
            return
        if run is None:
            raise RefusedError("it has already ended")
        plan = Plan(owner=run.owner, at=time.time(), run_started=run.started, has_saved=has_saved)
        plan = plan.with_folders(view)
        if isinstance(run, ProcessSource):  # a file-only run can be stopped only by its scheduler
            plan = await in_thread(partial(_with_processes, plan, run.run, for_sigterm=for_sigterm))
        self._plans.put(key, await self._reader(key, plan).with_existing_saves(plan, step))
        self._forget_old_plans()

    async def spare_others(
        self, key: str, run: LocalRun, others: Sequence[LocalRun], listed: Collection[str] | None
    ) -> None:
        """Take the other runs that this run has started out of its plan.

        Raises `RefusedError` if one would die with it anyway, unless the person who confirmed the
        cancel saw it `listed`. An older bot lists nothing, and sends None.
        """
        plan = self._plans.get(key)
        for other in others if listed is not None and not plan.killed else ():
            if other.id not in (listed or ()) and await in_thread(
                partial(would_die_with, other, run)
            ):
                raise RefusedError(
                    f"that would also stop {other.name} (pid {other.root.pid}), which it started"
                )
        foreign = await in_thread(partial(foreign_branches, run, others))
        if not set(foreign) <= set(plan.spared):
            own = [each for each in plan.family if each not in foreign]
            spared = list({*plan.spared, *foreign})
            self._update(key, family=own, spared=spared)

    def set_script_paused(self, key: str, *, paused: bool) -> None:
        """Pause or resume the job's scripts, and hold or release its container's exit.

        Each call with `paused` renews the pause.
        """
        plan = self._plans.get(key)
        if (plan.job_scripts or plan.container) and paused != plan.paused:
            self._update(key, paused=paused)
        if plan.container and paused:
            self.holds.hold(plan.container)
        elif plan.container:
            self.holds.release(plan.container)
        if paused:
            self.pauses.pause(plan.job_scripts)
        else:
            self.pauses.resume(plan.job_scripts)

    async def signal(self, key: str, delay_s: float = 0) -> None:
        """Send SIGTERM to the plan's ranks after `delay_s`, unless it has been sent already."""
        send_at = time.monotonic() + delay_s
        plan = self._plans.get(key)
        if plan.signalled:
            return
        # An ordinary save may have landed since the request, and is not the one that was asked for.
        # The scan must not delay the signal, which all nodes have to send together.
        with suppress(TimeoutError):
            async with asyncio.timeout(delay_s / 2 or _SCAN_BEFORE_SIGNAL_S):
                plan = await self._reader(key, plan).with_existing_saves(plan, plan.passed_step)
        if self._plans.get(key).signalled:  # by a repeat of this request, during the scan
            return
        # The signal is recorded before it is sent, because a second SIGTERM would start a second
        # save or kill the first.
        self._plans.put(key, plan.model_copy(update={"signalled": True}), revoking=True)
        if delay_s:
            await asyncio.sleep(send_at - time.monotonic())
        send_signal(plan.ranks, signal.SIGTERM)
        log.info("Sent SIGTERM to %s.", ", ".join(str(rank.pid) for rank in plan.ranks))

    async def freeze(self, key: str, guard: KillGuard) -> bool:
        """Stop the run's processes if `guard` allows a kill, and return whether it does.

        The guard is checked again once they are stopped, since a save can begin at any moment.
        """
        if self._plans.get(key).killed:
            return True
        if not await self._allows_kill(key, guard):
            self.thaw(key)
            return False
        plan = self._plans.get(key)
        living = await in_thread(partial(_live_family, plan))
        running = [each for each in living if (stat := live_stat(each)) and not stat.suspended]
        self._update(key, frozen=list({*plan.frozen, *running}))
        self.pauses.pause([*plan.frozen, *running])
        allowed = False
        try:
            await _until_stopped(running)
            allowed = await self._allows_kill(key, guard)
        finally:
            if not allowed:
                self.thaw(key)
        return allowed

    def thaw(self, key: str) -> None:
        """Continue the processes that `freeze` stopped."""
        if frozen := self._plans.get(key).frozen:
            self.pauses.resume(frozen)
            self._update(key, frozen=[])

    async def end(self, key: str) -> None:
        """Kill the plan's surviving processes and their descendants."""
        plan = self._plans.get(key)
        living = await in_thread(partial(_live_family, plan))
        if not plan.killed or set(living) - set(plan.family):
            exited = plan.ranks_exited or (not plan.killed and _ranks_have_exited(plan))
            everyone = list(dict.fromkeys([*plan.family, *living]))
            self._update(key, family=everyone, killed=True, ranks_exited=exited, frozen=[])
        # SIGKILL is used because SIGTERM could start a save that is then cut short. The launcher is
        # first in the list, so it cannot restart its ranks.
        send_signal(living, signal.SIGKILL)
        self.pauses.release(plan.frozen)
        if plan.paused and plan.container:
            # A container's first process ignores SIGTERM unless it has a handler, so its script
            # would go on to its next command. The hold keeps the kubelet from seeing this kill.
            send_signal([plan.container], signal.SIGKILL)
        elif plan.paused:
            # scancel resumes the scripts a moment before it sends its own SIGTERM, which would let
            # them run a command. This signal stays pending, and arrives as soon as they resume.
            send_signal(plan.job_scripts, signal.SIGTERM)

    async def status(
        self,
        key: str,
        view: RunFiles,
        on_gpus: Collection[int] | None,
        read_progress: ReadProgress | None = None,
        vanishes: Callable[[Path], str | None] = lambda _: None,
    ) -> StopStatus:
        """Report what the run has saved since the plan was made, and what is still alive.

        `on_gpus` holds the pids on this node's GPUs, or is None if they are unknown. `vanishes`
        gives the storage that holds a path, if that is deleted with the run's pod.
        """
        plan = self._plans.get(key)
        if (updated := plan.with_folders(view)) != plan:
            plan = updated
            self._plans.put(key, plan)
        # Processes are counted before the files are read. If no rank is alive, the files are then
        # known to be final.
        ranks_alive = sum(live_stat(each) is not None for each in plan.ranks)
        processes_alive = sum(live_stat(each) is not None for each in plan.family)
        reading = _without_vanishing(await self._read(key, read_progress), vanishes)
        # The evidence that the run moved on cannot be gathered again after it has been killed.
        saved = (each.checkpoint for each in reading.verdicts if each.state == "saved")
        verified = {str(each.path): each.written for each in saved}
        if verified and verified != plan.verified:
            self._update(key, verified=verified)
        overwritten = reading.overwritten if processes_alive else None
        is_alive = bool(processes_alive) or not plan.ranks
        return StopStatus(
            ranks_alive=ranks_alive,
            processes_alive=processes_alive,
            gpus_held=None if on_gpus is None else any(p.pid in on_gpus for p in plan.family),
            script_pid=plan.script.pid if plan.script and live_stat(plan.script) else None,
            folder_in_doubt=view.own_saves is not None,
            overwriting=printable(overwritten) if overwritten else None,
            **describe_saves(reading, view.trainer, is_alive=is_alive),
        )

    async def _allows_kill(self, key: str, guard: KillGuard) -> bool:
        reading = await self._read(key)
        if guard.written is not None:
            return reading.fingerprint == guard.written
        return reading.overwritten is None or not any(map(live_stat, self._plans.get(key).family))

    async def _read(self, key: str, read_progress: ReadProgress | None = None) -> SaveReading:
        plan = self._plans.get(key)
        exited = plan.ranks_exited or (not plan.killed and _ranks_have_exited(plan))
        processes = partial(_live_family, plan)
        return await self._reader(key, plan).read(plan, processes, read_progress, exited=exited)

    def _reader(self, key: str, plan: Plan) -> SaveReader:
        if key not in self._readers:
            self._readers[key] = SaveReader(plan.owner)
        return self._readers[key]

    def _update(self, key: str, **fields: object) -> None:
        self._plans.put(key, self._plans.get(key).model_copy(update=fields))

    def _forget_old_plans(self) -> None:
        self._plans.forget_before(time.time() - _KEEP_PLANS_S)
        self._readers = {key: each for key, each in self._readers.items() if key in self._plans}


def _with_processes(plan: Plan, run: LocalRun, *, for_sigterm: bool) -> Plan:
    """Return the plan with the run's processes filled in, or refuse if the cancel cannot work."""
    stats = [stat for rank in run.ranks if (stat := live_stat(rank.id))]
    living = family(run.processes, run.owner.uid)
    if not living:
        raise RefusedError("it has already ended")
    if not all(map(may_signal, run.processes)):
        raise RefusedError(f"gpuward may not signal {run.user}'s processes; run it as root")
    if for_sigterm and (not stats or sigterm_effect(run, stats) == "dies"):
        raise RefusedError("it does not catch SIGTERM now, so it would die without saving")
    numbers = (rank_number(rank) for rank in run.ranks)
    script = calling_script(run.root)
    shells = container_scripts(run.root) if run.pod else job_scripts(run.root)
    fields = {
        "ranks": [stat.id for stat in stats],
        "rank_numbers": frozenset(number for number in numbers if number is not None),
        "family": living,
        "script": script.id if script else None,
        "job_scripts": [shell.id for shell in shells],
        "container": run.container.first if run.pod and run.container else None,
    }
    return plan.model_copy(update=fields)


def _without_vanishing(reading: SaveReading, vanishes: Callable[[Path], str | None]) -> SaveReading:
    """Return the reading with no whole checkpoint counted that would be deleted with its pod."""
    verdicts = list(reading.verdicts)
    for index, verdict in enumerate(verdicts):
        if verdict.state != "partial" and (storage := vanishes(verdict.checkpoint.path)):
            reason = f"it is on {storage}, which is deleted with its pod"
            verdicts[index] = replace(verdict, state="unrelated", reason=reason, vetoes=True)
    return replace(reading, verdicts=verdicts)


def _live_family(plan: Plan) -> list[ProcessId]:
    spared = {each.pid for each in plan.spared if live_stat(each)}
    return family(plan.family, plan.owner.uid, without=spared)


def _ranks_have_exited(plan: Plan) -> bool:
    return bool(plan.ranks) and not any(map(live_stat, plan.ranks))


async def _until_stopped(processes: Sequence[ProcessId]) -> None:
    """Wait briefly for SIGSTOP to take effect. A process stuck in the kernel never stops."""
    deadline = time.monotonic() + _STOP_WAIT_S
    while time.monotonic() < deadline:
        if all(stat.suspended for stat in map(live_stat, processes) if stat):
            return
        await asyncio.sleep(0.005)
