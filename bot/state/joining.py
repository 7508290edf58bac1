"""Which parts may belong to one run, and what each of them may say about it.

A click or a policy stops every part of a run. Joining must therefore give nobody a right over
processes that their own node's collector did not report as that person's.
"""

from collections.abc import Mapping

from bot.state.node import Node
from bot.state.run import Run
from collectors.events import RunEvent


def is_published(run: Run, nodes: Mapping[str, Node]) -> bool:
    """Whether only publishers report on the run."""
    return False not in _published(run, nodes)


def is_mixed(run: Run, nodes: Mapping[str, Node]) -> bool:
    """Whether both publishers and collectors report on the run."""
    return len(_published(run, nodes)) > 1


def note_source(run: Run, node: Node) -> None:
    """Record that the node reports on the run. It may have stopped being a publisher."""
    summary = run.summary
    if summary.published is not None and (node.source == "publisher") not in summary.published:
        summary.published = None


def _published(run: Run, nodes: Mapping[str, Node]) -> set[bool]:
    """Return, for each kind of part that the run has, whether that is a publisher's."""
    if run.is_wide and (known := run.summary.published) and len(known) == 1:
        return known
    found = {nodes[part.node].source == "publisher" for part in run.parts}
    if run.is_wide:
        run.summary.published = found
    return found


def node_in_id(part_id: str) -> str | None:
    """Return the node in an id of the form that collectors use, `NODE:PID:START`."""
    node, *numbers = part_id.rsplit(":", 2)
    return node if len(numbers) == 2 and all(map(str.isdecimal, numbers)) else None


def is_same_training(run: Run, event: RunEvent) -> bool:
    """Whether a new part belongs to a live run that has the same user, and job or group."""
    if event.before_gpus:
        return False  # a job is a run by itself, and only until it has a training
    if event.group and event.group == run.group:
        return True
    if event.from_afar != all(part.from_afar for part in run.parts if part.outcome is None):
        # One job seen twice: its files from the login node, and its GPUs through ssh.
        return True
    # Without a rendezvous, the same command in the same job on another node is one run.
    same_command = not (event.group and run.group) and run.command == event.command
    return same_command and not run.summary.on(event.node).parts


def take_description(run: Run, event: RunEvent) -> None:
    """Give the run the owner, the command and the owner's settings that one part reports."""
    run.user, run.command = event.user or run.user, event.command or run.command
    run.workdir = event.workdir or run.workdir
    run.group, run.interactive = event.group, event.interactive
    run.keep_under_s, run.cancel_over_s = event.tuning.keep_under_s, event.tuning.cancel_over_s
    run.auto_cancel, run.stall_after_s = event.tuning.auto_cancel, event.tuning.stall_after_s
    run.auto_restart = event.tuning.auto_restart


def keep_agreed_settings(run: Run, event: RunEvent) -> None:
    """Remove from the run what would let a policy stop it, unless this part reports it too."""
    tuning = event.tuning
    run.auto_cancel = [rule for rule in run.auto_cancel if rule in tuning.auto_cancel]
    run.auto_restart = [rule for rule in run.auto_restart if rule in tuning.auto_restart]
    if (run.keep_under_s, run.cancel_over_s) != (tuning.keep_under_s, tuning.cancel_over_s):
        run.keep_under_s = run.cancel_over_s = None
    if run.stall_after_s and tuning.stall_after_s:
        run.stall_after_s = max(run.stall_after_s, tuning.stall_after_s)
    # A policy stops an interactive run without a save.
    run.interactive = run.interactive and event.interactive
