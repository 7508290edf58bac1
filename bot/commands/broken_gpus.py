"""`/gpus retire`, `/gpus repaired` and their buttons: an admin's verdict on a broken GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bot.commands.base import STALE_BUTTON, Caller, CommandContext, CommandError
from bot.commands.lookup import find_node
from bot.engine import Change, Engine
from bot.rules.gpu_fault import GPU_REPAIRED, RETIRE_GPU
from bot.state.gpu_health import can_mark_repaired
from bot.state.inventory import can_retire
from bot.state.node import GpuState, Node
from bot.text.cards import Button, Card

_MAX_CHOICE_BUTTONS = 16


@dataclass(frozen=True)
class GpuVerdict:
    """One thing that an admin can say of a GPU."""

    subcommand: str
    state: str  # completes "mark a GPU as"
    alert_action: str  # of the button on the alert, whose value is the node's name
    choice_action: str  # of a button that picks one GPU, whose value is "NODE\nUUID"
    applies: Callable[[Node, GpuState], bool]
    record: Callable[[Engine, Node, Sequence[GpuState], str, float], list[Change]]


RETIRE = GpuVerdict(
    "retire", "gone for good", RETIRE_GPU, "retire_this_gpu", can_retire, Engine.retire_gpus
)
REPAIRED = GpuVerdict(
    "repaired",
    "repaired",
    GPU_REPAIRED,
    "this_gpu_repaired",
    lambda _, gpu: can_mark_repaired(gpu),
    Engine.mark_gpus_repaired,
)
_VERDICTS = {
    action: verdict
    for verdict in (RETIRE, REPAIRED)
    for action in (verdict.alert_action, verdict.choice_action)
}
ACTIONS = frozenset(_VERDICTS)
CHOICE_ACTIONS = frozenset({RETIRE.choice_action, REPAIRED.choice_action})


def typed(bus: CommandContext, verdict: GpuVerdict, words: Sequence[str], caller: Caller) -> Card:
    """Handle `retire` or `repaired`, followed by `NODE [INDEX|UUID|all]`."""
    _require_admin(verdict, caller)
    if not words:
        raise CommandError(f"Name a node, and perhaps a GPU: `/gpus {verdict.subcommand} gpu1 3`.")
    if (node := find_node(bus.engine.cluster, words[0])) is None:
        raise CommandError(
            f"No node is named `{words[0]}`, so nothing was changed. `/gpus` lists the nodes."
        )
    candidates = _candidates(verdict, node)
    wanted = " ".join(words[1:]).casefold().removeprefix("gpu ")
    if wanted == "all":
        return _record(bus, verdict, node, candidates, caller)
    named = [gpu for gpu in candidates if wanted in ("", str(gpu.index), gpu.uuid.casefold())]
    if not named:
        raise CommandError(
            f"No faulty GPU of {node.name} is `{' '.join(words[1:])}`, so nothing was changed. "
            f"You can name: {_titles(candidates)}."
        )
    return _record_or_ask(bus, verdict, node, named, caller)


def press(bus: CommandContext, action: str, value: str, caller: Caller) -> Card:
    """Handle a button on an alert, or one that picks a GPU."""
    verdict = _VERDICTS[action]
    _require_admin(verdict, caller)
    name, _, uuid = value.partition("\n")
    if (node := bus.engine.cluster.nodes.get(name)) is None:
        raise CommandError(STALE_BUTTON)
    gpus = _candidates(verdict, node)
    if action == verdict.choice_action:
        gpus = [gpu for gpu in gpus if gpu.uuid == uuid]
    else:
        gpus = [gpu for gpu in gpus if not gpu.retired]  # an alert is never about a retired GPU
    if not gpus:
        raise CommandError(STALE_BUTTON)
    return _record_or_ask(bus, verdict, node, gpus, caller)


def _require_admin(verdict: GpuVerdict, caller: Caller) -> None:
    if not caller.admin:
        raise CommandError(
            f"That is not allowed: only an admin can mark a GPU as {verdict.state}. "
            "Nothing was changed."
        )


def _candidates(verdict: GpuVerdict, node: Node) -> list[GpuState]:
    if gpus := [gpu for gpu in node.gpus if verdict.applies(node, gpu)]:
        return gpus
    if verdict is REPAIRED and (lost := [gpu for gpu in node.gpus if gpu.lost]):
        raise CommandError(
            f"The driver still cannot reach {_titles(lost)}, so nothing was changed. "
            f"After a repair, restart the collector on {node.name}."
        )
    raise CommandError(
        f"{node.name} has no faulty GPU to mark as {verdict.state}. Nothing was changed."
    )


def _record_or_ask(
    bus: CommandContext, verdict: GpuVerdict, node: Node, gpus: list[GpuState], caller: Caller
) -> Card:
    if len(gpus) == 1:
        return _record(bus, verdict, node, gpus, caller)
    lines = (
        *(f"{gpu.title}{', missing' if gpu.is_missing else ''}" for gpu in gpus),
        f"Nothing was changed yet. For all of them, type `{bus.engine.config.slack.gpus_command} "
        f"{verdict.subcommand} {node.name} all`.",
    )
    buttons = (
        Button(gpu.title, verdict.choice_action, f"{node.name}\n{gpu.uuid}")
        for gpu in gpus[:_MAX_CHOICE_BUTTONS]
    )
    return Card(f"Which GPU of {node.name} is {verdict.state}?", lines=lines, buttons=(*buttons,))


def _record(
    bus: CommandContext, verdict: GpuVerdict, node: Node, gpus: list[GpuState], caller: Caller
) -> Card:
    bus.commit(verdict.record(bus.engine, node, gpus, caller.name, bus.clock()))
    lines = []
    if verdict is REPAIRED:
        lines.append("If the driver still reports a fault, the alert will say so.")
    elif listed := [gpu for gpu in gpus if gpu in node.gpus]:
        lines.append(
            f"The driver still lists {_titles(listed)}, which will raise no alert and not count as "
            f"free. To undo this, type `{bus.engine.config.slack.gpus_command} repaired "
            f"{node.name}`."
        )
    return Card(f"Marked {_titles(gpus)} of {node.name} as {verdict.state}", lines=tuple(lines))


def _titles(gpus: Sequence[GpuState]) -> str:
    return ", ".join(gpu.title for gpu in gpus)
