"""The Log button."""

import asyncio
import uuid

from bot.bus import Bus
from bot.cancel.machine import REQUEST_LIFE_S
from bot.cards import Card
from bot.commands.base import Caller, CommandError, not_allowed
from bot.state.run import Part, Run
from collectors.requests import Glimpse, Peek

_MOST_PARTS = 8


async def peek(bus: Bus, run: Run, caller: Caller) -> Card:
    if not caller.may_control(run.user):
        raise CommandError(not_allowed(caller, run.title, run.user))
    parts = run.parts[:_MOST_PARTS]
    glimpses = await asyncio.gather(*(_ask(bus, part) for part in parts))
    stacks = [
        f"{part.node}: {stack}"
        for part, glimpse in zip(parts, glimpses, strict=True)
        for stack in glimpse.stacks
    ]
    notes = dict.fromkeys(note for glimpse in glimpses for note in glimpse.notes)
    lines = next((glimpse.lines for glimpse in glimpses if glimpse.lines), [])
    if not lines:
        notes["It has no log that gpuward can read."] = None
    return Card(f"The last lines of {run.title}", lines=(*stacks, *notes), excerpt="\n".join(lines))


async def _ask(bus: Bus, part: Part) -> Glimpse:
    request = Peek(id=uuid.uuid4().hex, run=part.id, expires=bus.clock() + REQUEST_LIFE_S)
    answer = await bus.ask(part.node, request)
    return answer.glimpse or Glimpse(notes=[f"{part.node}: {answer.refusal or answer.failure}."])
