"""`/gpus notify`: join or leave the waitlist for free GPUs."""

from collections.abc import Sequence

from bot.alerts.board import WaitlistEntry
from bot.commands.base import Caller, CommandContext
from bot.commands.lists import count_and_model
from bot.text.cards import Card
from collectors.common.units import DAY, format_duration, plural

_EXPIRY_S = 7 * DAY


def notify(bus: CommandContext, words: Sequence[str], caller: Caller) -> Card:
    """Handle `notify N [MODEL]` and `notify off`."""
    if [word.lower() for word in words] in (["off"], ["stop"], ["cancel"]):
        bus.commit(bus.engine.leave_waitlist(caller.person, caller.name))
        return Card("You are no longer waiting for GPUs")
    count, model = count_and_model(bus.engine, words)
    entry = WaitlistEntry(caller.person, caller.name, count, model, bus.clock() + _EXPIRY_S)
    bus.commit(bus.engine.join_waitlist(entry))
    wanted = plural(count, f"{model} GPU".strip())
    lines = ["This replaces any earlier request, and expires in a week. `notify off` ends it."]
    if wait_s := bus.engine.config.claims.free_after:
        lines.append(f"A GPU counts once it has been free for {format_duration(wait_s)}.")
    return Card(f"You will get one message when one node has {wanted} free", lines=tuple(lines))
