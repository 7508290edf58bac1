"""Gathers a run's last log lines and the Python stacks of its ranks on this node."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from collectors.diagnostics.flight_recorder import find_dumps
from collectors.diagnostics.ranks import MAX_DUMPS_AT_ONCE, rank_numbers, sample_ranks, world_size
from collectors.host.failures import cause_of
from collectors.requests import Diagnostics, DiagnosticsRequest, RankSample
from collectors.run_files.followed import FollowedRun

_LOG_TIMEOUT_S = 3
_FLIGHT_RECORDER_TIMEOUT_S = 2


async def gather_diagnostics(
    followed: FollowedRun,
    request: DiagnosticsRequest | None = None,
    dump_slots: asyncio.Semaphore | None = None,
) -> Diagnostics:
    """Return what the request asks for, with a note for whatever could not be read.

    With no request, return the last lines and stacks. `dump_slots` limits the dumps at a time.
    """
    request = request or DiagnosticsRequest(id="-", run=followed.subject.id, expires=0)
    if not followed.subject.owner.can_impersonate and not request.compare_ranks:
        return Diagnostics(notes=list(followed.view.blind_spots))
    ranks, (lines, notes), flight_recorder = await asyncio.gather(
        _ranks(followed, request, dump_slots or asyncio.Semaphore(MAX_DUMPS_AT_ONCE)),
        _last_lines(followed, request),
        _flight_recorder(followed),
    )
    report = Diagnostics(lines=lines, notes=notes, flight_recorder=flight_recorder)
    if request.compare_ranks:
        size = world_size(followed.local) if followed.local else None
        return report.model_copy(update={"ranks": ranks, "world_size": size})
    reasons = dict.fromkeys(rank.unread for rank in ranks if rank.unread and rank.state != "dead")
    return report.model_copy(update={"stacks": _stack_lines(ranks), "notes": [*reasons, *notes]})


async def _ranks(
    followed: FollowedRun, request: DiagnosticsRequest, slots: asyncio.Semaphore
) -> list[RankSample]:
    if followed.local is None:
        return []
    return await sample_ranks(
        followed.local, slots, repeatedly=request.compare_ranks, with_code=request.with_code
    )


async def _last_lines(
    followed: FollowedRun, request: DiagnosticsRequest
) -> tuple[list[str], list[str]]:
    """Return the end of the run's log, and the reasons why it is missing."""
    if not request.with_log:
        return [], []
    if not followed.subject.owner.can_impersonate:
        return [], list(followed.view.blind_spots)
    try:
        return await asyncio.wait_for(followed.lane.run(followed.watcher.tail), _LOG_TIMEOUT_S), []
    except TimeoutError:
        return [], ["Reading its log timed out. The file system may be slow or hung."]
    except Exception as error:  # the stacks are still worth showing
        return [], [f"Its log cannot be read ({cause_of(error)})."]


async def _flight_recorder(followed: FollowedRun) -> str | None:
    run = followed.local
    if run and run.owner.can_impersonate and (numbers := rank_numbers(run)):
        with suppress(OSError, TimeoutError):  # a hung file system may be the cause of the stall
            finding = followed.lane.run(partial(find_dumps, run, numbers))
            return await asyncio.wait_for(finding, _FLIGHT_RECORDER_TIMEOUT_S)
    return None


def _stack_lines(ranks: Sequence[RankSample]) -> list[str]:
    """Return one line for each distinct stack, with the ranks that have it."""
    names_by_stack: dict[str, list[str]] = defaultdict(list)
    for rank in ranks:
        if rank.stack:
            names_by_stack[rank.stack].append(rank.name)
    lines = [f"{', '.join(names)} at {stack}" for stack, names in names_by_stack.items()]
    return lines + [f"{rank.name} has {stack}" for rank in ranks for stack in rank.workers]
