"""The answers to "Was this right?"."""

from bot.alerts.alert import Alert, Feedback
from bot.alerts.feedback import FEEDBACK, RIGHT, WRONG
from bot.commands.base import STALE_BUTTON, Caller, CommandContext, CommandError, not_allowed
from bot.commands.mutes import may_answer
from bot.text.cards import Card, Notice

ACTIONS = frozenset({FEEDBACK})


async def press(bus: CommandContext, action: str, value: str, caller: Caller) -> Card:
    """Record an answer, in place of any earlier one."""
    answer, _, alert_id = value.partition(" ")
    if answer not in (RIGHT, WRONG):
        raise CommandError(STALE_BUTTON)
    if not bus.engine.config.feedback.enabled:
        raise CommandError("Answers are no longer collected: feedback.enabled is false.")
    alert = _find(bus, alert_id)
    if not (caller.oncall or may_answer(bus.engine, caller, alert)):
        raise CommandError(not_allowed(caller, "that run", ", ".join(alert.owners)))
    changes = bus.engine.give_feedback(alert, Feedback(answer == RIGHT, caller.name), bus.clock())
    if not _is_on_its_message(bus, alert):
        changes = [c for c in changes if not (isinstance(c, Notice) and c.key == alert.message)]
    bus.commit(changes)
    if answer == RIGHT:
        return Card("Noted: this alert was right. Thank you.")
    lines = ["It is counted in the report, and helps an admin to choose better settings."]
    if alert.state == "firing":
        lines.append('The alert goes on firing. To end it, press "This is normal".')
    return Card("Noted: this was a false alarm. Thank you.", lines=tuple(lines))


def _find(bus: CommandContext, alert_id: str) -> Alert:
    """The open or closed alert that has asked. Raises `CommandError`."""
    is_open = alert_id in bus.engine.alerts.by_id
    alert = bus.engine.alerts.by_id[alert_id] if is_open else bus.store.alert(alert_id)
    if alert is None:
        raise CommandError("That alert is no longer kept, so the answer was not recorded.")
    if not alert.asks_feedback:
        raise CommandError(STALE_BUTTON)
    if not is_open and alert.state != "resolved":
        # Its end has not been stored yet. Storing this older copy would open it again.
        raise CommandError("The bot cannot write to its state folder. Answer again later.")
    return alert


def _is_on_its_message(bus: CommandContext, alert: Alert) -> bool:
    """Whether the alert's message still shows it, and not a recurrence that has taken it over."""
    if alert.state == "firing":
        return True
    message = bus.store.messages.get(alert.message or "")
    menus = message.notice.card.menus if message else ()
    return any(value.endswith(alert.id) for menu in menus for _, value in menu.options)
