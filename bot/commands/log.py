"""`/gpus log RUN` and the Log button: a run's last lines, and where each rank is in its code."""

import asyncio
import uuid

from bot.alerts.alert import run_key
from bot.cancel.machine import REQUEST_LIFE_S
from bot.commands.base import Caller, CommandContext, CommandError, may_act, not_allowed
from bot.diagnosis.stacks import stack_lines
from bot.diagnosis.survey import is_stalled, parts_with_processes, survey_ranks
from bot.diagnosis.suspects import diagnose, flight_recorder_notes
from bot.state.run import Part, Run
from bot.text.cards import Card
from collectors.requests import Diagnostics, DiagnosticsRequest

_MAX_PARTS = 8


async def show_log(bus: CommandContext, run: Run, caller: Caller) -> Card:
    """Ask the run's collectors for diagnostics. They are for on-call, and those who `may_act`."""
    if not (caller.oncall or may_act(bus.engine, caller, run.user, run.id)):
        raise CommandError(not_allowed(caller, run.title, run.user))
    if _has_stalled(bus, run) and parts_with_processes(run):
        survey = await survey_ranks(run, bus.ask, bus.clock, for_log=True)
        reports, findings = survey.reports, [*diagnose(survey).lines, *stack_lines(survey)]
        if not any(report.lines for _, report in reports):
            # The log may be known only to a part that has ended, or that is on another machine.
            sampled = {part.id for part in parts_with_processes(run)}
            reports += await _ask_parts(bus, [p for p in run.parts if p.id not in sampled])
    else:
        reports = await _ask_parts(bus, run.parts)
        findings = [f"{node}: {stack}" for node, report in reports for stack in report.stacks]
        findings += flight_recorder_notes(reports)
    notes = dict.fromkeys(note for _, report in reports for note in report.notes)
    lines = next((report.lines for _, report in reports if report.lines), [])
    if not lines:
        notes["It has no log that gpuward can read."] = None
    return Card(
        f"The last lines of {run.title}", lines=(*findings, *notes), excerpt="\n".join(lines)
    )


def _has_stalled(bus: CommandContext, run: Run) -> bool:
    engine, key = bus.engine, run_key(run.id)
    alerts = (engine.alerts.get(name, key) for name in engine.alerts.firing_on(key))
    return any(is_stalled(alert, run, engine.now) for alert in alerts if alert)


async def _ask_parts(bus: CommandContext, parts: list[Part]) -> list[tuple[str, Diagnostics]]:
    """Ask about the first few parts. Returns each one's node and report."""
    parts = parts[:_MAX_PARTS]
    reports = await asyncio.gather(*(_ask(bus, part) for part in parts))
    return [(part.node, report) for part, report in zip(parts, reports, strict=True)]


async def _ask(bus: CommandContext, part: Part) -> Diagnostics:
    request = DiagnosticsRequest(
        id=uuid.uuid4().hex, run=part.id, expires=bus.clock() + REQUEST_LIFE_S
    )
    answer = await bus.ask(part.node, request)
    return answer.glimpse or Diagnostics(
        notes=[f"{part.node}: {answer.refusal or answer.failure}."]
    )
