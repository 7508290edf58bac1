"""The question "Was this right?" on an alert."""

from bot.alerts.alert import Alert
from bot.text.cards import Menu

FEEDBACK = "feedback"  # the action of its menu
# Each answer's value is one of these words, a space and the alert's id. Posted messages hold them.
RIGHT, WRONG = "right", "wrong"


def question(alert: Alert) -> tuple[Menu, ...]:
    """The menu that asks about this alert, if its rule asks."""
    if not alert.asks_feedback:
        return ()
    yes, no = f"{RIGHT} {alert.id}", f"{WRONG} {alert.id}"
    label, selected = "Was this right?", None
    if answer := alert.feedback:
        label += f" {'Yes' if answer.right else 'No'}, says {answer.by}."
        selected = yes if answer.right else no
    return (Menu(label, FEEDBACK, (("Yes", yes), ("No", no)), selected),)
