"""Finds the run, node or user that someone typed."""

from difflib import get_close_matches

from bot.commands.base import CommandError
from bot.state.cluster import Cluster
from bot.state.node import Node
from bot.state.run import Run
from bot.state.sweeps import is_called
from bot.text import phrases

_MAX_CANDIDATES = 10


class UnknownRunError(CommandError):
    """No run has the typed name. The name may still be a node's or a user's."""


def find_node(cluster: Cluster, typed: str) -> Node | None:
    """Find a node by its name, in any letter case, with or without its domain."""
    wanted = typed.casefold().rstrip("/")
    names = (wanted, wanted.partition(".")[0]) if not {":", " "} & set(wanted) else ()
    by_name = {name.casefold(): node for name, node in cluster.nodes.items()}
    return next((by_name[name] for name in names if name in by_name), None)


def find_users(cluster: Cluster, typed: str) -> frozenset[str]:
    """Find the owners of runs by name. An exact match wins over matches in another letter case."""
    users = {run.user for run in cluster.runs.values() if run.user}
    return frozenset(users & {typed} or (u for u in users if u.casefold() == typed.casefold()))


def find_run(cluster: Cluster, typed: str) -> Run:
    """Find a run by job id, `job ID`, `node:pid`, pid or name. A live run wins over an ended one.

    Raises `UnknownRunError` if none matches, and `CommandError` if several live runs do.
    """
    wanted = typed.strip().strip("`'\"“”‘’").casefold()
    host, _, pid = wanted.partition(":")
    if pid.isdecimal() and (node := find_node(cluster, host)):
        wanted = f"{node.name.casefold()}:{pid}"
    matches = [run for run in cluster.runs.values() if wanted in _names(run)]
    matches = matches or [run for run in cluster.runs.values() if is_called(run, wanted)]
    live = [run for run in matches if run.ended_at is None]
    if len(live) == 1:
        return live[0]
    if live:
        candidates = [
            f"{run.address} ({phrases.owner(run)}'s {run.display_name} on {phrases.place(run)})"
            for run in live[:_MAX_CANDIDATES]
        ]
        raise CommandError(
            f"`{typed}` fits {len(live)} runs. Name one of: {'; '.join(candidates)}."
        )
    if matches:
        return max(matches, key=lambda run: run.ended_at or 0)
    # Only names are suggested. A similar pid or job id belongs to another run, and is not a typo.
    known = {run.display_name.casefold() for run in cluster.runs.values() if run.ended_at is None}
    guesses = get_close_matches(wanted, known, n=1)
    hint = f" Did you mean `{guesses[0]}`?" if guesses else ""
    raise UnknownRunError(f"No run is named `{typed}`.{hint} `/gpus` lists them.")


def _names(run: Run) -> set[str]:
    """Everything that someone may type to mean this run."""
    names = [run.name, f"{run.name}.py", run.display_name, run.title, run.label, run.id]
    if run.job:
        names.append(f"job {run.job}")
    for part in run.parts:
        names.append(part.id)
        for pid in part.pids:
            names += [str(pid), f"{part.node}:{pid}"]
    return {name.casefold() for name in names}


def run_by_id(cluster: Cluster, run_id: str) -> Run:
    """The run that a button names. Ids include the start time, so a reused pid cannot match."""
    if run := cluster.runs.get(run_id):
        return run
    raise CommandError("That run ended a while ago, and is no longer known. Nothing was changed.")
