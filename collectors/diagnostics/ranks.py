"""Samples the states and Python stacks of a run's ranks on this node, without pausing them."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from collectors.common.units import plural
from collectors.diagnostics.places import place, waiting_for
from collectors.host.processes import (
    Process,
    ProcessId,
    descendants,
    live_stat,
    read_process,
)
from collectors.host.stacks import (
    CannotTraceError,
    Frame,
    NoStackError,
    describe_stack,
    main_thread_frames,
)
from collectors.requests import RankSample
from collectors.runs import commands
from collectors.runs.local import LocalRun

MAX_DUMPS_AT_ONCE = 4  # each dump is one py-spy process

_MAX_RANKS = 64
_SAMPLES = 4
_SPARE_SAMPLES = 2  # a dump of a process that is running can fail
_GAP_S = 0.2
# The bot waits 10 s for an answer. Killing a py-spy that has hung can take 1 s after each limit.
_RANKS_TIMEOUT_S = 5
_WORKERS_TIMEOUT_S = 2
_MAX_WORKERS = 32  # for each rank
_MAX_WORKER_STACKS = 4
_STATES = {"T": "stopped", "t": "stopped", "D": "io"}
_WORKER_STATES = {"stopped": " (stopped)", "io": " (in uninterruptible I/O)"}
_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_NO_FRAMES = "py-spy found no frame to show. It omits those of files whose paths are not UTF-8."


@dataclass
class _Probe:
    """The samples of one process so far. They outlast a timeout that interrupts the sampling."""

    process: ProcessId
    slots: asyncio.Semaphore
    states: list[str | None] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    waits: set[str | None] = field(default_factory=set)
    frames: list[Frame] = field(default_factory=list)  # of the latest dump
    unread: str = "py-spy did not answer."
    can_trace: bool = True

    @property
    def state(self) -> str | None:
        """The value of `RankSample.state`. A moment in I/O or under a tracer does not count."""
        if "dead" in self.states:
            return "dead"
        return self.states[0] if len(set(self.states)) == 1 else None

    @property
    def waiting_for(self) -> str | None:
        return next(iter(self.waits)) if len(self.waits) == 1 else None

    def read_state(self) -> str | None:
        stat = live_stat(self.process)
        self.states.append(_STATES.get(stat.state) if stat else "dead")
        return self.states[-1]

    async def dump(self) -> None:
        try:
            async with self.slots:
                # The process may have ended during the wait, and its pid may be another's by now.
                if live_stat(self.process) is None:
                    return
                frames = await main_thread_frames(self.process.pid)
        except (NoStackError, OSError) as error:
            self.unread, self.can_trace = str(error), not isinstance(error, CannotTraceError)
            return
        if frames:
            self.frames = frames
            self.places.append(place(frames))
            self.waits.add(waiting_for(frames))
        else:
            self.unread = _NO_FRAMES

    async def once(self) -> None:
        self.read_state()
        await self.dump()

    async def repeatedly(self, *, with_code: bool) -> None:
        for taken in range(1, _SAMPLES + _SPARE_SAMPLES + 1):
            # A state that explains the hang needs no stack, and py-spy itself may block on a
            # process that is in I/O.
            if self.read_state() is None and self.can_trace:
                await self.dump()
            needs_more = self.can_trace and not self.state and len(self.places) < _SAMPLES
            if taken >= _SAMPLES and not needs_more:
                break
            await asyncio.sleep(_GAP_S)
        if self.state and with_code:
            await self.dump()


async def sample_ranks(
    run: LocalRun, slots: asyncio.Semaphore, *, repeatedly: bool, with_code: bool
) -> list[RankSample]:
    """Sample each of the run's ranks, once or `repeatedly`. `slots` limits the dumps at a time."""
    ranks, exited = _find_ranks(run)
    probes = [_Probe(rank.id, slots) for rank in ranks]
    work = (each.repeatedly(with_code=with_code) if repeatedly else each.once() for each in probes)
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*work), _RANKS_TIMEOUT_S)
    workers = await asyncio.gather(
        *(_worker_stacks(probe if with_code else None, ranks) for probe in probes)
    )
    samples = [
        RankSample(
            pid=rank.pid,
            rank=_number(rank, run),
            state=probe.state,
            places=probe.places,
            waiting_for=probe.waiting_for,
            unread=None if probe.places else probe.unread,
            stack=describe_stack(probe.frames) if with_code and probe.frames else None,
            workers=stacks,
        )
        for rank, probe, stacks in zip(ranks, probes, workers, strict=True)
    ]
    return [*samples, *(RankSample(rank=number, state="dead") for number in exited)]


def world_size(run: LocalRun) -> int | None:
    """The number of ranks on all the run's nodes, if a launcher has told its ranks."""
    numbered = (rank for rank in run.ranks if commands.rank_number(rank) is not None)
    sizes = (_variable(rank, name) for rank in numbered for name in _SIZE_VARIABLES)
    return next(filter(None, sizes), None)


def rank_numbers(run: LocalRun) -> set[int]:
    """The numbers of the run's ranks on this node, including any that have exited."""
    numbers = {_number(rank, run) for rank in run.ranks}
    return {number for number in numbers if number is not None} | set(_launched_numbers(run))


def _launched_numbers(run: LocalRun) -> range:
    """The numbers of the ranks that the run's launcher started, if their variables show that."""
    lead = run.ranks[0] if run.ranks else run.main
    rank, local, size = (
        _variable(lead, name) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    if rank is None or local is None or size is None or not commands.is_launcher(run.root):
        return range(0)
    return range(rank - local, rank - local + size)[:_MAX_RANKS]


def _find_ranks(run: LocalRun) -> tuple[list[Process], list[int]]:
    """Return the run's ranks, and the numbers of those that its launcher started and has lost."""
    ranks = list(run.ranks)
    missing = set(_launched_numbers(run)) - set(map(commands.rank_number, ranks))
    if missing and live_stat(run.root.id):
        # A rank that has never opened a GPU may be alive without being one of `run.ranks`.
        for stat in descendants(run.root.pid, without={rank.pid for rank in ranks}):
            process = read_process(stat.id.pid)
            if process is None or commands.is_loader_worker(process.comm):
                continue  # workers inherit their rank's number
            if (number := commands.rank_number(process)) in missing:
                ranks.append(process)
                missing.remove(number)
    return ranks[:_MAX_RANKS], sorted(missing)


def _number(rank: Process, run: LocalRun) -> int | None:
    number = commands.rank_number(rank)
    # Lightning's first rank starts the others, and so has no number in its own environment.
    if number is None and rank.id == run.root.id and any(map(commands.rank_number, run.ranks)):
        return 0
    return number


def _variable(process: Process, name: str) -> int | None:
    text = process.environ.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 9 else None


async def _worker_stacks(rank: _Probe | None, ranks: Sequence[Process]) -> list[str]:
    """Describe the workers of a rank that waits for its loader, the rarest stack first."""
    if rank is None or rank.waiting_for != "loader":
        return []
    below = list(descendants(rank.process.pid, without={each.pid for each in ranks}))
    # An older PyTorch does not give its workers a name of their own.
    workers = [stat for stat in below if commands.is_loader_worker(stat.comm)] or below
    probes = [_Probe(stat.id, rank.slots) for stat in workers[:_MAX_WORKERS]]
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(p.once() for p in probes)), _WORKERS_TIMEOUT_S)
    counts = Counter(
        _WORKER_STATES.get(probe.state or "", "")
        + (f" at {describe_stack(probe.frames)}" if probe.frames else f": {probe.unread}")
        for probe in probes
    )
    rarest = sorted(counts, key=counts.__getitem__)[:_MAX_WORKER_STACKS]
    return [f"{plural(counts[text], 'loader worker')}{text}" for text in rarest]
