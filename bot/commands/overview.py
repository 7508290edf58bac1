"""`/gpus` and `/gpus NODE`: a table of every GPU, or a summary if the cluster is large."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import nlargest
from itertools import accumulate, groupby

from bot.alerts.alert import node_key, run_key
from bot.claims.messages import claim_notes
from bot.commands.run_actions import SHOW_NODE, listed_run_actions
from bot.engine import Engine
from bot.rules.registry import NODE_DOWN, rule_class
from bot.state.availability import Status, Unit, gpu_statuses, status, withheld
from bot.state.drains import why_closed
from bot.state.node import GpuState, Node, Occupant
from bot.state.run import Run, with_label
from bot.state.status_cache import all_statuses
from bot.text import phrases
from bot.text.cards import Button, Card, Item, joined
from collectors.common.units import format_duration, plural

Row = tuple[str, ...]

_HEADINGS = ("NODE", "GPU", "USER", "LOAD", "MEMORY", "RUN", "STEP", "ETA", "")
_UNKNOWN = "?"
_MAX_NAME_CHARACTERS = 24
_MAX_NOTES = 10
_MAX_GPUS_LISTED = 64
_MAX_NODES_LISTED = 48
_MAX_NODES_WITH_BUTTONS = 40  # each button takes one of the 50 blocks of a Slack message


def overview(engine: Engine) -> Card:
    """The reply to a bare `/gpus`."""
    nodes = engine.cluster.nodes.values()
    if any(total > _MAX_GPUS_LISTED for total in accumulate(len(node.gpus) for node in nodes)):
        return _summary(engine)
    return gpu_table(engine, sorted(nodes, key=lambda node: natural_sort_key(node.name)))


def gpu_table(engine: Engine, nodes: Sequence[Node]) -> Card:
    """A row for each GPU of these nodes and each run on it, then the runs that hold no GPU."""
    gpus = [(node, gpu) for node in nodes for gpu in node.gpus]
    kept = {node.name: withheld(engine.cluster, node, engine.now) for node in nodes}
    rows_by_node = {
        node.name: [row for gpu in node.gpus for row in _rows(engine, node, gpu, kept[node.name])]
        for node in nodes
    }
    rows = [row for each in rows_by_node.values() for row in each]
    on_gpus = {occupant.run for _, gpu in gpus for occupant in gpu.workers}
    runs = {run.id: run for node in nodes for run in engine.cluster.runs_on(node)}
    rows += [
        (phrases.hosts(run), "-", phrases.owner(run), "", "", *run_cells(engine, run))
        for run in runs.values()
        if run.id not in on_gpus
    ]
    # A head node has no GPU. That is worth a note only if no other node has one.
    noted = [node for node in nodes if node.gpus or node.driver != "absent" or not gpus]
    if (own := engine.config.collector).scheduler == "kubernetes":  # the bot's pod never has one
        noted = [node for node in noted if node.gpus or node.name != own.node]
    notes = [note for node in noted for note in _notes(engine, node)][:_MAX_NOTES]
    notes += claim_notes(nodes)
    table = (_HEADINGS, *rows) if rows else ()
    free = {n.name: gpu_statuses(engine.cluster, n, engine.now).count("free") for n in nodes}
    items = [
        Item(_node_heading(node, free[node.name]), notes=_gpu_lines(rows_by_node[node.name]))
        for node in nodes
        if node.gpus
    ]
    items += (run_item(engine, run) for run in alerts_first(engine, runs.values()))
    if not gpus:
        if not notes and not rows:
            notes = ["No collector has reported yet."]
        return Card("No GPUs in sight", lines=tuple(notes), table=table, items=tuple(items))
    models = phrases.listed(dict.fromkeys(gpu.name for _, gpu in gpus))
    title = f"{sum(free.values())} of {plural(len(gpus), 'GPU')} free ({models})"
    return Card(title, lines=tuple(notes), table=table, items=tuple(items))


def _node_heading(node: Node, free: int) -> str:
    return joined(node.name, f"{free} of {len(node.gpus)} free")


def _gpu_lines(rows: Sequence[Row]) -> tuple[str, ...]:
    """A short line for each of a node's rows. Neighbours that are alike share a line."""

    def describe(row: Row) -> str:
        _, _, user, load, memory, run, step, _, flags = row
        # Only a run's row has a step cell. The run's own item gives its name and its alerts.
        faults = (flag for flag in flags.split(", ") if flag in ("faulty", "lost"))
        return joined(user, None if step else run, f"{load} load", memory, *faults)

    lines = []
    for text, alike in groupby(rows, describe):
        lines.append(f"GPU {','.join(row[1] for row in alike)}: {text}")
    return tuple(lines)


def _summary(engine: Engine) -> Card:
    states = all_statuses(engine.cluster, engine.now)
    # Most nodes are alike, so they are counted in groups: by model, and by their GPUs' statuses.
    groups: dict[tuple[str, tuple[Status, ...]], list[Node]] = defaultdict(list)
    for name, node in engine.cluster.nodes.items():
        if node.gpus:
            groups[node.gpus[0].name, tuple(states[name])].append(node)
    counts: Counter[Status] = Counter()
    models: dict[str, list[int]] = {}
    for (model, pattern), alike in groups.items():
        for state in pattern:
            counts[state] += len(alike)
        tally = models.setdefault(model, [0, 0])
        tally[0] += pattern.count("free") * len(alike)
        tally[1] += len(alike[0].gpus) * len(alike)
    nodes = [node for alike in groups.values() for node in alike]
    spread = plural(len(nodes), "node")
    firing = Counter(alert.rule for alert in engine.alerts if alert.state == "firing")
    lines = [
        *(f"{name}: {free:,} of {total:,} free" for name, (free, total) in models.items()),
        ", ".join(f"{count:,} {state}" for state, count in counts.most_common()) + ".",
        "Alerts: "
        + (", ".join(f"{count} {rule}" for rule, count in firing.items()) or "none")
        + ".",
        *closed_notes(engine, nodes),
        "For more, add a node's name, `free`, `me`, `runs`, `users` or `alerts`.",
    ]
    if len(nodes) > _MAX_NODES_LISTED:
        lines.append("The nodes with the most free GPUs:")
        firsts = (node for alike in groups.values() for node in alike[:_MAX_NOTES])
        nodes = nlargest(_MAX_NOTES, firsts, key=lambda node: states[node.name].count("free"))
    rows, items = [], []
    for node in sorted(nodes, key=lambda node: natural_sort_key(node.name)):
        free = states[node.name].count("free")
        users = phrases.listed(dict.fromkeys(map(phrases.owner, engine.cluster.runs_on(node))))
        rows.append((node.name, f"{free}/{len(node.gpus)}", users))
        buttons = (Button("Details", SHOW_NODE, node.name),)
        has_room = len(nodes) <= _MAX_NODES_WITH_BUTTONS
        items.append(Item(_node_heading(node, free), users, buttons if has_room else ()))
    title = f"{counts['free']:,} of {plural(counts.total(), 'GPU')} free, on {spread}"
    table = (("NODE", "FREE", "USERS"), *rows)
    return Card(title, lines=tuple(lines), table=table, items=tuple(items))


def _rows(engine: Engine, node: Node, gpu: GpuState, kept: dict[Unit, Status]) -> Iterator[Row]:
    current = node.is_current(engine.now)
    load = f"{gpu.util:.0f}%" if current and gpu.util is not None else _UNKNOWN
    units: list[tuple[int | None, float | None, float | None]] = [
        (each.id, each.mem_used_mib, each.mem_total_mib) for each in gpu.slices
    ]
    for instance, used, total in units or [(None, gpu.mem_used_mib, gpu.mem_total_mib)]:
        label = str(gpu.index) if instance is None else f"{gpu.index}/{instance}"
        if gpu.is_missing:  # another GPU may have its index now
            label = f"was {label}"
        memory = f"{_gib(used if current else None)}/{_gib(total)}G"
        occupants = [
            each
            for each in gpu.occupants
            if instance in (None, each.slice) and not each.graphics and not each.stray
        ]
        for occupant in occupants:
            *cells, flags = _occupant_cells(engine, occupant)
            if gpu.is_faulty:
                flags = ", ".join(filter(None, (status(node, gpu, engine.now), flags)))
            user = occupant.user or (occupant.run and engine.cluster.runs[occupant.run].user)
            yield (node.name, label, user or _UNKNOWN, load, memory, *cells, flags)
        if not occupants:
            word = status(node, gpu, engine.now, instance)
            if word == "free":
                word = kept.get((gpu.index, instance), word)
            yield (node.name, label, word, load, memory, "", "", "", "")


def _occupant_cells(engine: Engine, occupant: Occupant) -> Row:
    if occupant.run:
        return run_cells(engine, engine.cluster.runs[occupant.run])
    process = f"pid {occupant.pids[0]}"
    return (f"{process}, not found" if occupant.gone else process, "", "", "")


def run_cells(engine: Engine, run: Run) -> Row:
    """A run's cells in a table: its name, step, ETA and flags."""
    flags = run_flags(engine, run)
    eta_s = None if is_halted(flags) else run.training.eta_s
    if run.before_gpus:
        flags.append("not on its GPUs yet")
    return (
        with_label(phrases.short_name(run, _MAX_NAME_CHARACTERS), run.label),
        phrases.step(run) or "-",
        "-" if eta_s is None else format_duration(eta_s),
        ", ".join(flags),
    )


def run_item(engine: Engine, run: Run) -> Item:
    """A run's entry in a list, with its actions."""
    name, step, eta, flags = run_cells(engine, run)
    if run.training.step is not None:
        step = f"step {step}"
    progress = (None if step == "-" else step, None if eta == "-" else f"ETA {eta}")
    return Item(
        joined(name, flags),
        joined(phrases.owner(run), phrases.place(run), *progress),
        listed_run_actions(engine, run),
    )


def alerts_first(engine: Engine, runs: Iterable[Run]) -> list[Run]:
    """Sort runs for a list: those with alerts first, and then the largest."""
    return sorted(runs, key=lambda run: (not run_flags(engine, run), -len(run.gpus)))


def run_flags(engine: Engine, run: Run) -> list[str]:
    """The names of the rules that are firing for the run, then "suspended" and "cancelling"."""
    flags = engine.alerts.firing_on(run_key(run.id))
    if run.suspended:
        flags.append("suspended")
    if engine.cancels.active_on(run.id):
        flags.append("cancelling")
    return flags


def is_halted(flags: Sequence[str]) -> bool:
    """Whether a run with these flags is not training, so that its speed and ETA are out of date."""
    return "suspended" in flags or any(rule_class(flag).means_halted for flag in flags)


def _notes(engine: Engine, node: Node) -> Iterator[str]:
    """What is wrong with a node, if anything."""
    firing = engine.alerts.firing_on(node_key(node.name))
    templates = [note for name in firing if (note := rule_class(name).overview_note)]
    if NODE_DOWN in firing:
        yield f"{node.name} has been silent for {format_duration(engine.now - node.heard_at)}."
    elif node.driver == "absent":
        yield f"{node.name} has no NVIDIA GPU or driver ({node.driver_detail})."
    elif node.driver != "ok":
        yield f"The GPUs of {node.name} cannot be read: {node.driver_detail}."
    elif templates:
        yield from (template.format(node.name) for template in templates)
    elif any(status(node, gpu, engine.now) == "held" for gpu in node.gpus):
        yield (
            f"{node.name} has GPU memory in use with no visible owner: a leftover process, or one "
            "hidden from gpuward. Try `fuser -v /dev/nvidia*` there."
        )
    yield from closed_notes(engine, [node])


def closed_notes(engine: Engine, nodes: Iterable[Node]) -> list[str]:
    """A sentence for each of the first few nodes that take no new work, with the reason."""
    closable: set[str] = set()  # `why_closed` is too slow to ask of every node of a large cluster
    for queue in engine.cluster.queues:
        closable.update(queue.closed_nodes, (name for name, why in queue.nodes.items() if why))
    nodes = (node for node in nodes if node.drain or node.name in closable)
    reasons = ((node.name, why_closed(engine.cluster, node)) for node in nodes)
    return [f"{name} takes no new jobs ({why})." for name, why in reasons if why][:_MAX_NOTES]


def _gib(mib: float | None) -> str:
    if mib is None:
        return _UNKNOWN
    return f"{mib / 1024:.1f}" if 0 < round(mib / 1024, 1) < 10 else f"{mib / 1024:.0f}"


def natural_sort_key(name: str) -> tuple[str, int, str]:
    """A sort key with which gpu2 comes before gpu10."""
    return name.rstrip("0123456789"), len(name), name
