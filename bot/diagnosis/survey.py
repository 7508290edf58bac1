"""Asks all of a run's collectors to sample its ranks, and puts their answers together."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from bot.alerts.alert import Alert
from bot.cancel.machine import REQUEST_LIFE_S
from bot.clock import Clock
from bot.rules.registry import rule_class
from bot.state.run import Part, Run
from collectors.requests import Answer, Diagnostics, DiagnosticsRequest, RankSample, Request

AskNode = Callable[[str, Request], Awaitable[Answer]]

_MAX_REQUESTS_AT_ONCE = 512
_TIMEOUT_S = 30
_PARTS_WITH_LOG = 8
_STALLED_AGAIN_S = 60  # a run that moved after its alert fired has stopped again after this long


class NodeRank(NamedTuple):
    """A rank's sample, and the node that it runs on."""

    node: str
    sample: RankSample

    def __str__(self) -> str:
        return f"{self.sample.name} on {self.node}"


@dataclass
class Survey:
    """What a run's collectors have reported of its ranks."""

    ranks: list[NodeRank] = field(default_factory=list)
    reports: list[tuple[str, Diagnostics]] = field(default_factory=list)  # with each one's node
    missing: dict[str, str] = field(default_factory=dict)  # by node: why its ranks are unknown

    @property
    def world_size(self) -> int:
        """How many ranks the run has, whether or not they were all seen."""
        return max([len(self.ranks), *(report.world_size or 0 for _, report in self.reports)])


def is_stalled(alert: Alert, run: Run, now: float) -> bool:
    """Whether the alert asks for the run's ranks to be compared, and the run is still not moving.

    An alert goes on firing for a while after progress resumes, and moving ranks differ by chance.
    """
    if alert.state != "firing" or not rule_class(alert.rule).compares_ranks:
        return False
    firing_s = now - (alert.fired_at or now)
    return not run.rhythm.has_progressed or run.rhythm.silence_s >= min(firing_s, _STALLED_AGAIN_S)


def parts_with_processes(run: Run) -> list[Part]:
    """The live parts whose processes a collector may be able to see."""
    return [part for part in run.live_parts if not part.from_afar]


async def survey_ranks(run: Run, ask: AskNode, clock: Clock, *, for_log: bool) -> Survey:
    """Sample every rank of a run whose progress has stopped.

    Log lines and lines of code leave the nodes only `for_log`.
    """
    parts = parts_with_processes(run)
    slots = asyncio.Semaphore(_MAX_REQUESTS_AT_ONCE)
    answers = [Answer(id="-", failure="no answer")] * len(parts)

    async def ask_part(index: int, part: Part) -> None:
        async with slots:
            request = DiagnosticsRequest(
                id=uuid.uuid4().hex,
                run=part.id,
                expires=clock() + REQUEST_LIFE_S,
                compare_ranks=True,
                with_log=for_log and index < _PARTS_WITH_LOG,
                with_code=for_log,
            )
            answers[index] = await ask(part.node, request)

    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*map(ask_part, range(len(parts)), parts)), _TIMEOUT_S)
    survey = Survey()
    for part, answer in zip(parts, answers, strict=True):
        if (report := answer.glimpse) is None:
            survey.missing[part.node] = answer.refusal or answer.failure or "no answer"
            continue
        survey.reports.append((part.node, report))
        if report.ranks is None:
            survey.missing[part.node] = "its collector is too old; upgrade gpuward on that node"
        survey.ranks += [NodeRank(part.node, sample) for sample in report.ranks or ()]
    survey.ranks += _ranks_of_ended_parts(run)
    return survey


def _ranks_of_ended_parts(run: Run) -> list[NodeRank]:
    """The ranks that have exited with their part, and that no other part has replaced."""
    replaced = {rank.number for part in run.live_parts for rank in part.ranks}
    exited = {
        rank.number: NodeRank(part.node, RankSample(rank=rank.number, state="dead"))
        for part in run.parts
        if part.outcome is not None
        for rank in part.ranks
        if rank.number is not None and rank.number not in replaced
    }
    return list(exited.values())
