"""`/gpus` and `/gpus NODE`: every GPU at a glance; or, of a large cluster, what matters."""

from collections import Counter
from collections.abc import Iterator, Sequence

from bot.alerts.alert import node_key, run_key
from bot.cards import Card, shorten
from bot.engine import Engine
from bot.state import phrases
from bot.state.availability import status
from bot.state.node import GpuState, Node, Occupant
from bot.state.run import Run
from collectors.units import format_duration, plural

Row = tuple[str, ...]

_HEADINGS = ("NODE", "GPU", "USER", "LOAD", "MEMORY", "RUN", "STEP", "ETA", "")
_UNKNOWN = "?"
_MOST_NAME_CHARACTERS = 24
_MOST_NOTES = 10
_MOST_GPUS_LISTED = 64
_MOST_NODES_LISTED = 48


def overview(engine: Engine) -> Card:
    nodes = list(engine.cluster.nodes.values())
    if sum(len(node.gpus) for node in nodes) > _MOST_GPUS_LISTED:
        return _summary(engine, [node for node in nodes if node.gpus])
    return gpu_table(engine, sorted(nodes, key=lambda node: natural(node.name)))


def gpu_table(engine: Engine, nodes: Sequence[Node]) -> Card:
    gpus = [(node, gpu) for node in nodes for gpu in node.gpus]
    rows = [row for node, gpu in gpus for row in _rows(engine, node, gpu)]
    seated = {seat.run for _, gpu in gpus for seat in gpu.workers}
    runs = {run.id: run for node in nodes for run in engine.cluster.runs_on(node)}
    rows += [
        (phrases.hosts(run), "-", phrases.owner(run), "", "", *run_cells(engine, run))
        for run in runs.values()
        if run.id not in seated
    ]
    # A head node has no GPU, which is worth saying only if there are none elsewhere.
    noted = [node for node in nodes if node.gpus or node.driver != "absent" or not gpus]
    notes = [note for node in noted for note in _notes(engine, node)][:_MOST_NOTES]
    table = (_HEADINGS, *rows) if rows else ()
    if not gpus:
        lines = notes or ["No collector has reported yet."] * (not rows)
        return Card("No GPUs in sight", lines=tuple(lines), table=table)
    models = phrases.listed(dict.fromkeys(gpu.name for _, gpu in gpus))
    free = sum(status(node, gpu, engine.now) == "free" for node, gpu in gpus)
    title = f"{free} of {plural(len(gpus), 'GPU')} free ({models})"
    return Card(title, lines=tuple(notes), table=table)


def _summary(engine: Engine, nodes: list[Node]) -> Card:
    states = {node.name: [status(node, gpu, engine.now) for gpu in node.gpus] for node in nodes}
    counts = Counter(state for node in nodes for state in states[node.name])
    models: dict[str, list[int]] = {}
    for node in nodes:
        tally = models.setdefault(node.gpus[0].name, [0, 0])
        tally[0] += states[node.name].count("free")
        tally[1] += len(node.gpus)
    firing = Counter(alert.rule for alert in engine.alerts if alert.state == "firing")
    lines = [
        *(f"{name}: {free:,} of {total:,} free" for name, (free, total) in models.items()),
        ", ".join(f"{count:,} {state}" for state, count in counts.most_common()) + ".",
        "Alerts: "
        + (", ".join(f"{count} {rule}" for rule, count in firing.items()) or "none")
        + ".",
        "For more, add a node's name, `free`, `me`, `runs`, `users` or `alerts`.",
    ]
    if len(nodes) > _MOST_NODES_LISTED:
        lines.append("The nodes with the most free GPUs:")
        nodes = sorted(nodes, key=lambda node: -states[node.name].count("free"))[:_MOST_NOTES]
    rows = [
        (
            node.name,
            f"{states[node.name].count('free')}/{len(node.gpus)}",
            phrases.listed(dict.fromkeys(map(phrases.owner, engine.cluster.runs_on(node)))),
        )
        for node in sorted(nodes, key=lambda node: natural(node.name))
    ]
    total, spread = plural(counts.total(), "GPU"), plural(len(states), "node")
    title = f"{counts['free']:,} of {total} free, on {spread}"
    return Card(title, lines=tuple(lines), table=(("NODE", "FREE", "USERS"), *rows))


def _rows(engine: Engine, node: Node, gpu: GpuState) -> Iterator[Row]:
    current = node.is_current(engine.now)
    load = f"{gpu.util:.0f}%" if current and gpu.util is not None else _UNKNOWN
    units: list[tuple[int | None, float | None, float | None]] = [
        (each.id, each.mem_used_mib, each.mem_total_mib) for each in gpu.slices
    ]
    for instance, used, total in units or [(None, gpu.mem_used_mib, gpu.mem_total_mib)]:
        label = str(gpu.index) if instance is None else f"{gpu.index}/{instance}"
        memory = f"{_gib(used if current else None)}/{_gib(total)}G"
        seats = [
            each
            for each in gpu.occupants
            if instance in (None, each.slice) and not each.graphics and not each.stray
        ]
        for seat in seats:
            yield (node.name, label, seat.user or _UNKNOWN, load, memory, *_seated(engine, seat))
        if not seats:
            word = status(node, gpu, engine.now, instance)
            yield (node.name, label, word, load, memory, "", "", "", "")


def _seated(engine: Engine, seat: Occupant) -> Row:
    if seat.run:
        return run_cells(engine, engine.cluster.runs[seat.run])
    return (f"pid {seat.pids[0]}" + ", not found" * seat.gone, "", "", "")


def run_cells(engine: Engine, run: Run) -> Row:
    """Its name, step, ETA and troubles."""
    flags = troubles(engine, run)
    eta_s = None if is_halted(flags) else run.training.eta_s
    return (
        f"{shorten(run.name, _MOST_NAME_CHARACTERS)} ({run.label})",
        phrases.step(run) or "-",
        "-" if eta_s is None else format_duration(eta_s),
        ", ".join(flags),
    )


def troubles(engine: Engine, run: Run) -> list[str]:
    """The rules that are firing on the run, and anything else that stops it."""
    firing = engine.alerts.firing_on(run_key(run.id))
    cancelling = engine.cancels.active_on(run.id) is not None
    return [*firing, *["suspended"] * run.suspended, *["cancelling"] * cancelling]


def is_halted(flags: Sequence[str]) -> bool:
    """With these troubles, its last speed and the ETA from it no longer hold."""
    return not {"stall", "failed", "suspended"}.isdisjoint(flags)


def _notes(engine: Engine, node: Node) -> Iterator[str]:
    firing = engine.alerts.firing_on(node_key(node.name))
    if "node_down" in firing:
        yield f"{node.name} has been silent for {format_duration(engine.now - node.heard_at)}."
    elif node.driver == "absent":
        yield f"{node.name} has no NVIDIA GPU or driver ({node.driver_detail})."
    elif node.driver != "ok":
        yield f"The GPUs of {node.name} cannot be read: {node.driver_detail}."
    elif "gpu_fault" in firing:
        yield f"{node.name} has a GPU fault."
    elif any(status(node, gpu, engine.now) == "held" for gpu in node.gpus):
        yield (
            f"{node.name} has GPU memory in use with no owner in sight: a leftover process, or one "
            "hidden from gpuward. Try `fuser -v /dev/nvidia*` there."
        )


def _gib(mib: float | None) -> str:
    if mib is None:
        return _UNKNOWN
    return f"{mib / 1024:.1f}" if 0 < round(mib / 1024, 1) < 10 else f"{mib / 1024:.0f}"


def natural(name: str) -> tuple[str, int, str]:
    """gpu2 comes before gpu10."""
    return name.rstrip("0123456789"), len(name), name
