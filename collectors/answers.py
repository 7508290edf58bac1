"""Answering the bot's requests."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from collectors.config import CollectorSettings
from collectors.host.processes import Process, live_stat
from collectors.host.stacks import NoStackError, python_stack
from collectors.jobs import JobWatch
from collectors.requests import (
    Answer,
    CancelStep,
    End,
    EndJob,
    Glimpse,
    Peek,
    Prepare,
    RefusedError,
    Request,
    Signal,
)
from collectors.runs.commands import rank_number
from collectors.runs.followed import Followed, FollowedRuns
from collectors.runs.view import View
from collectors.stop import Stopper

_MOST_STACKS = 16


@dataclass
class Sight:
    """What the latest samples have shown."""

    knows_all_runs: bool = False
    on_gpus: set[int] | None = None


class Answerer:
    def __init__(
        self,
        settings: CollectorSettings,
        state_dir: Path,
        runs: FollowedRuns,
        jobs: JobWatch,
        sight: Sight,
        now: Callable[[], float],
    ) -> None:
        self._settings, self._runs, self._sight, self._now = settings, runs, sight, now
        self._jobs = jobs
        self._stopper = Stopper(state_dir / "cancels")
        self.pauses = self._stopper.pauses

    async def answer(self, request: Request) -> Answer:
        if self._now() > request.expires:
            return Answer(id=request.id, failure="the request came too late")
        followed = self._runs.get(request.run)
        try:
            if isinstance(request, Peek):
                return Answer(id=request.id, glimpse=await _glimpse(followed))
            if not self._settings.allow_cancel:
                raise RefusedError(f"{self._settings.node} is set to refuse cancels")
            if isinstance(request, EndJob):
                return await self._jobs.end(request)
            return await self._cancel_step(request, followed)
        except RefusedError as refusal:
            return Answer(id=request.id, refusal=str(refusal))
        except OSError as error:
            return Answer(id=request.id, failure=str(error))

    async def _cancel_step(self, request: CancelStep, followed: Followed | None) -> Answer:
        # One cancel may cover several parts on this node.
        key = f"{request.cancel}-{hashlib.sha256(request.run.encode()).hexdigest()[:12]}"
        if not isinstance(request, Prepare):
            self._stopper.set_script_paused(key, paused=request.pause_script)
        if isinstance(request, Signal):
            await self._stopper.signal(key, request.delay_s)
            return Answer(id=request.id)
        if isinstance(request, End):
            await self._stopper.end(key)
        if followed and (request.others_dirs or not _has_its_own_folder(followed.view)):
            # Only a read shows whether a new checkpoint is its own.
            await self._runs.read(followed, list(map(Path, request.others_dirs)))
        view = followed.view if followed else View()
        if not isinstance(request, Prepare):
            status = await self._stopper.status(key, view, self._sight.on_gpus)
            return Answer(id=request.id, status=status)
        if followed is None and not self._sight.knows_all_runs:
            return Answer(id=request.id, failure="its node has not listed its runs yet")
        subject = followed.subject if followed and not followed.ended else None
        step = followed.watcher.step if followed else None
        await self._stopper.prepare(key, subject, view, step, for_sigterm=request.for_sigterm)
        return Answer(id=request.id)


def _has_its_own_folder(view: View) -> bool:
    return bool(view.output_dirs) and view.own_saves is None


async def _glimpse(followed: Followed | None) -> Glimpse:
    if followed is None:
        raise RefusedError("its collector no longer knows it")
    if not followed.subject.owner.within_reach:
        return Glimpse(notes=list(followed.view.blind_spots))
    every = followed.local.ranks if followed.local else ()
    ranks = [rank for rank in every if live_stat(rank.id)][:_MOST_STACKS]
    stacks = await asyncio.gather(*(python_stack(r.pid) for r in ranks), return_exceptions=True)
    at: dict[str, list[str]] = defaultdict(list)
    notes = {str(stack): None for stack in stacks if isinstance(stack, NoStackError | OSError)}
    for rank, stack in zip(ranks, stacks, strict=True):
        if isinstance(stack, str):
            at[stack].append(_rank_name(rank))
    try:
        lines = await asyncio.wait_for(followed.lane.run(followed.watcher.tail), 3)
    except TimeoutError:
        lines, notes["Its log does not answer."] = [], None
    places = [f"{', '.join(names)} at {stack}" for stack, names in at.items()]
    return Glimpse(lines=lines, stacks=places, notes=list(notes))


def _rank_name(rank: Process) -> str:
    number = rank_number(rank)
    return f"pid {rank.pid}" if number is None else f"rank {number}"
