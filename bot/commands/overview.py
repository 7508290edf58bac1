"""`/gpus`: every GPU at a glance."""

from collections.abc import Iterator

from bot.alerts.alert import node_key, run_key
from bot.cards import Card, shorten
from bot.engine import Engine
from bot.state import phrases
from bot.state.node import GpuState, Node, Occupant
from bot.state.run import Run
from collectors.units import format_duration, plural

Row = tuple[str, ...]

_HEADINGS = ("NODE", "GPU", "USER", "LOAD", "MEMORY", "RUN", "STEP", "ETA", "")
_UNKNOWN = "?"
_MOST_NAME_CHARACTERS = 24
_MOST_NOTES = 10
# Drivers and desktops hold a little without any process being listed.
_UNOWNED_MIB = 1536


def overview(engine: Engine) -> Card:
    nodes = sorted(engine.cluster.nodes.values(), key=lambda node: _natural(node.name))
    gpus = [(node, gpu) for node in nodes for gpu in node.gpus]
    rows = [row for node, gpu in gpus for row in _rows(engine, node, gpu)]
    seated = {seat.run for _, gpu in gpus for seat in gpu.workers}
    rows += [
        (phrases.hosts(run), "-", phrases.owner(run), "", "", *_about(engine, run))
        for run in engine.cluster.runs.values()
        if run.ended_at is None and run.id not in seated
    ]
    # A head node has no GPU, which is worth saying only if there are none elsewhere.
    noted = [node for node in nodes if node.gpus or node.driver != "absent" or not gpus]
    notes = [note for node in noted for note in _notes(engine, node)][:_MOST_NOTES]
    if not gpus:
        lines = notes or ["No collector has reported yet."]
        return Card(
            "No GPUs in sight", lines=tuple(lines), table=(_HEADINGS, *rows) if rows else ()
        )
    models = phrases.listed(dict.fromkeys(gpu.name for _, gpu in gpus))
    free = sum(status(node, gpu, engine.now) == "free" for node, gpu in gpus)
    title = f"{free} of {plural(len(gpus), 'GPU')} free ({models})"
    return Card(title, lines=tuple(notes), table=(_HEADINGS, *rows))


def status(node: Node, gpu: GpuState, now: float, instance: int | None = None) -> str:
    """One of free, busy, held (memory without a live owner), lost and unknown."""
    if gpu.lost:
        return "lost"
    if not node.is_current(now) or not gpu.occupants_known:
        return "unknown"
    seats = [each for each in gpu.occupants if instance is None or each.slice == instance]
    if any(not each.graphics and not each.gone and not each.stray for each in seats):
        return "busy"
    listed_mib = sum(each.mem_mib or 0 for each in gpu.occupants)
    unowned = instance is None and (gpu.mem_used_mib or 0) - listed_mib > _UNOWNED_MIB
    # A desktop's share is often not listed by process.
    drawing = any(each.graphics and each.mem_mib is None for each in seats)
    return "held" if any(each.gone for each in seats) or (unowned and not drawing) else "free"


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
        return _about(engine, engine.cluster.runs[seat.run])
    return (f"pid {seat.pids[0]}" + ", not found" * seat.gone, "", "", "")


def _about(engine: Engine, run: Run) -> Row:
    flags = troubles(engine, run)
    eta_s = None if "stall" in flags else run.training.eta_s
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


def _notes(engine: Engine, node: Node) -> Iterator[str]:
    if "node_down" in engine.alerts.firing_on(node_key(node.name)):
        yield f"{node.name} has been silent for {format_duration(engine.now - node.heard_at)}."
    elif node.driver == "absent":
        yield f"{node.name} has no NVIDIA GPU or driver ({node.driver_detail})."
    elif node.driver != "ok":
        yield f"The GPUs of {node.name} cannot be read: {node.driver_detail}."
    elif any(status(node, gpu, engine.now) == "held" for gpu in node.gpus):
        yield (
            f"{node.name} has GPU memory in use with no owner in sight: a leftover process, or one "
            "hidden from gpuward. Try `fuser -v /dev/nvidia*` there."
        )


def _gib(mib: float | None) -> str:
    return _UNKNOWN if mib is None else f"{mib / 1024:.{1 if 0 < mib < 10_189 else 0}f}"


def _natural(name: str) -> tuple[str, int, str]:
    """gpu2 comes before gpu10."""
    return name.rstrip("0123456789"), len(name), name
