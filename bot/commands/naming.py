"""Finding the run that someone means."""

from collections.abc import Iterator
from difflib import get_close_matches

from bot.commands.base import CommandError
from bot.state import phrases
from bot.state.cluster import Cluster
from bot.state.node import Node
from bot.state.run import Run

_MOST_CANDIDATES = 10


class UnknownRunError(CommandError):
    pass


def find_node(cluster: Cluster, typed: str) -> Node | None:
    """In any letter case, with or without its domain."""
    wanted = typed.casefold().rstrip("/")
    names = (wanted, wanted.partition(".")[0]) if not {":", " "} & set(wanted) else ()
    by_name = {name.casefold(): node for name, node in cluster.nodes.items()}
    return next((by_name[name] for name in names if name in by_name), None)


def find_users(cluster: Cluster, typed: str) -> frozenset[str]:
    """In any letter case, unless an account is spelt just so."""
    users = {run.user for run in cluster.runs.values() if run.user}
    return frozenset(users & {typed} or (u for u in users if u.casefold() == typed.casefold()))


def find_run(cluster: Cluster, typed: str) -> Run:
    """By job id, `job ID`, `node:pid`, bare pid or name. A live run wins over an ended one."""
    wanted = typed.strip().strip("`'\"“”‘’").casefold()
    host, _, pid = wanted.partition(":")
    if pid.isdecimal() and (node := find_node(cluster, host)):
        wanted = f"{node.name.casefold()}:{pid}"
    matches = [run for run in cluster.runs.values() if wanted in _names(run)]
    live = [run for run in matches if run.ended_at is None]
    if len(live) == 1:
        return live[0]
    if live:
        candidates = [
            f"{run.address} ({phrases.owner(run)}'s {run.name} on {phrases.place(run)})"
            for run in live[:_MOST_CANDIDATES]
        ]
        raise CommandError(
            f"`{typed}` fits {len(live)} runs. Name one of: {'; '.join(candidates)}."
        )
    if matches:
        return max(matches, key=lambda run: run.ended_at or 0)
    # A near miss among numbers is another run, not a typo.
    known = {run.name.casefold() for run in cluster.runs.values() if run.ended_at is None}
    guesses = get_close_matches(wanted, known, n=1)
    hint = f" Did you mean `{guesses[0]}`?" if guesses else ""
    raise UnknownRunError(f"No run is named `{typed}`.{hint} `/gpus` lists them.")


def _names(run: Run) -> set[str]:
    def every() -> Iterator[str]:
        yield from (run.name, f"{run.name}.py", run.title, run.label, run.job or run.id)
        if run.job:
            yield f"job {run.job}"
        for part in run.parts:
            yield part.id
            for pid in part.pids:
                yield from (str(pid), f"{part.node}:{pid}")

    return {name.casefold() for name in every()}


def run_by_id(cluster: Cluster, run_id: str) -> Run:
    """The run on a button. Its id holds its start time, so a reused pid is never it."""
    if run := cluster.runs.get(run_id):
        return run
    raise CommandError("That run ended a while ago, and is no longer known. Nothing was changed.")
