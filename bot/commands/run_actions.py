"""The buttons of a listed run. Anyone may be shown them, because each press is authorised."""

from bot.alerts.messages import OFFER_RESTART, run_buttons
from bot.engine import Engine
from bot.state.run import Run
from bot.text.cards import Button

# The actions of buttons. Posted messages hold these values, so they must not change.
SHOW_RUN, SHOW_CHART, SHOW_NODE = "show_run", "show_chart", "show_node"


def details_button(run_id: str) -> Button:
    return Button("Details", SHOW_RUN, run_id)


def run_actions(engine: Engine, run: Run) -> tuple[Button, ...]:
    """Log, Cancel, Chart and Restart, as far as they apply to the run."""
    buttons = (*run_buttons(run), Button("Chart", SHOW_CHART, run.id))
    if engine.config.cancel.allow_restart and (run.ended_at is None or run.ended_early):
        return (*buttons, Button("Restart…", OFFER_RESTART, run.id))
    return buttons


def listed_run_actions(engine: Engine, run: Run) -> tuple[Button, ...]:
    """Details and the run's other actions. Those that lead to stopping it come last."""
    actions = sorted(run_actions(engine, run), key=lambda button: button.label.endswith("…"))
    return (details_button(run.id), *actions)
