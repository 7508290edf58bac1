"""A person's home page: their runs, their alerts, the free GPUs and their settings."""

from bot.alerts.alert import Alert
from bot.commands import lists, preferences
from bot.commands.base import Caller, CommandContext, CommandError
from bot.commands.overview import alerts_first, run_item
from bot.engine import Engine
from bot.text.cards import Card
from collectors.common.units import plural

MY_RUNS = "My runs"

_NOT_LINKED = "Your Slack account is not linked to a Unix account; an admin can link it."


def home_cards(context: CommandContext, caller: Caller) -> dict[str, Card]:
    """The page's cards, by their headings."""
    engine = context.engine
    try:
        settings = preferences.settings(context, [], caller)
    except CommandError as error:
        settings = Card(str(error))
    return {
        MY_RUNS: _my_runs(engine, caller),
        "My alerts": lists.alerts_to_answer(engine, lambda each: _is_for(engine, caller, each)),
        "Free GPUs": lists.all_free(engine),
        "My settings": settings,
    }


def _my_runs(engine: Engine, caller: Caller) -> Card:
    live = (run for run in engine.cluster.runs.values() if run.ended_at is None)
    mine = alerts_first(engine, (run for run in live if _is_mine(engine, caller, run.user, run.id)))
    return Card(
        plural(len(mine), "run"),
        lines=() if caller.accounts else (_NOT_LINKED,),
        items=tuple(run_item(engine, run) for run in mine),
    )


def _is_for(engine: Engine, caller: Caller, alert: Alert) -> bool:
    """Whether the alert is about the caller's runs, or is one that they are to answer on call."""
    if (caller.admin or caller.oncall) and (alert.audience == "oncall" or alert.escalated):
        return True
    runs = (alert.subject.run, *alert.explains)
    return any(_is_mine(engine, caller, owner, run) for owner in alert.owners for run in runs)


def _is_mine(engine: Engine, caller: Caller, owner: str | None, run_id: str | None) -> bool:
    """Whether the caller owns the run, watches it, or has had it handed over."""
    return owner in caller.accounts or any(
        each.reader in caller.readers and each.covers(owner, run_id)
        for each in engine.people.followers
    )
