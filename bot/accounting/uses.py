"""Decides whose each GPU of a node is, and what it is being used for, from its latest sample."""

from collections import Counter
from collections.abc import Iterator

from bot.state.availability import Status, gpu_statuses, status, withheld
from bot.state.cluster import Cluster
from bot.state.gpu_time import Use
from bot.state.load import GpuUse
from bot.state.node import GpuState, Node, Occupant
from bot.state.run import Run

# A GPU or a fraction of one: the GPU, the run on it, the user, the use, and the fraction.
Share = tuple[GpuState, Run | None, str | None, Use, float]

_IDLE_UTIL = 3
_UNUSED: dict[Status, Use] = {"free": "free", "closed": "out_of_service"}


def shares_of(cluster: Cluster, node: Node) -> list[Share]:
    """Divide the node's GPUs into shares. Each GPU's shares add up to 1."""
    shares: list[Share] = []
    others = []
    for gpu in node.gpus:
        occupants = gpu.occupants
        # The usual case comes first, because this runs for every GPU at every poll.
        if (
            len(occupants) == 1
            and (run := cluster.runs.get(occupants[0].run or ""))
            and gpu.occupants_known
            and not (gpu.slices or occupants[0].stray or gpu.retired or gpu.is_broken)
        ):
            shares.append((gpu, run, run.user, _use_by(run, node, gpu), 1.0))
        else:
            others.append(gpu)
    if others:
        shares += _other_shares(cluster, node, others)
    return shares


def _use_by(run: Run, node: Node, gpu: GpuState) -> Use:
    """Return what the run does with a GPU. Hangs, start-up and lost work are told apart later."""
    use: GpuUse | None = run.gpus.get(f"{node.name}/{gpu.uuid}")
    load, activity = use.load if use else None, run.rhythm
    if load == "work" or (load == "pinned" and activity.load != "barrier"):
        return "held_idle" if use and use.sharers > 1 and run.suspended else "working"
    if activity.saving:
        return "starting_and_saving"
    if load is None and not run.suspended:
        # A MIG slice has no utilisation, so only the run's steps can show that it works.
        return "working" if activity.advances > 1 and not activity.overdue else "not_observed"
    return "held_idle"


def _other_shares(cluster: Cluster, node: Node, gpus: list[GpuState]) -> Iterator[Share]:
    """Yield the shares of GPUs that are unused, shared, partitioned, broken or unreadable."""
    now = node.heard_at  # the caller has checked that the sample is recent
    states = dict(zip(map(id, node.gpus), gpu_statuses(cluster, node, now), strict=True))
    kept = withheld(cluster, node, now) if any(gpu.slices for gpu in gpus) else {}
    queue = cluster.queues.of_node(node.name)
    grantees: dict[str | None, float] | None = None
    for gpu in gpus:
        for instance, size in _units(gpu):
            state = states[id(gpu)]
            if instance is not None:
                state = kept.get((gpu.index, instance)) or status(node, gpu, now, instance)
            if state == "held" and node.just_vacated:  # the sample still shows the memory
                state = "free"
            if state in ("lost", "faulty"):
                yield gpu, None, None, "out_of_service", size
            elif state == "busy":
                yield from _occupants_shares(cluster, node, gpu, instance, size)
            elif state == "held":
                is_idle = gpu.util is not None and gpu.util <= _IDLE_UTIL
                yield gpu, None, None, "held_idle" if is_idle else "not_observed", size
            elif queue and not queue.answering:  # a job may have been given it since
                yield gpu, None, None, "not_observed", size
            elif state == "claimed" and (claim := node.claim_on(gpu)):
                yield gpu, None, claim.holder.account, "granted_unused", size
            elif state == "granted":
                grantees = grantees or _grantees(cluster, node)
                for user, fraction in grantees.items():
                    yield gpu, None, user, "granted_unused", size * fraction
            else:
                yield gpu, None, None, _UNUSED.get(state, "not_observed"), size


def _units(gpu: GpuState) -> list[tuple[int | None, float]]:
    """Return the id of each MIG slice and its fraction of the GPU, which goes by its memory."""
    if not gpu.slices:
        return [(None, 1.0)]
    sizes = [each.mem_total_mib or 0 for each in gpu.slices]
    if min(sizes) <= 0:
        sizes = [1.0] * len(sizes)
    return [(each.id, size / sum(sizes)) for each, size in zip(gpu.slices, sizes, strict=True)]


def _computes(occupant: Occupant) -> bool:
    return not (occupant.graphics or occupant.gone or occupant.stray)


def _occupants_shares(
    cluster: Cluster, node: Node, gpu: GpuState, instance: int | None, size: float
) -> Iterator[Share]:
    """Split a busy GPU or slice equally between its runs, or else its other processes."""
    here = [o for o in gpu.occupants if _computes(o) and instance in (None, o.slice)]
    if runs := [cluster.runs[o.run] for o in here if o.run in cluster.runs]:
        for run in runs:
            yield gpu, run, run.user, _use_by(run, node, gpu), size / len(runs)
        return
    use: Use = "not_observed"
    if gpu.util is not None:
        use = "held_idle" if gpu.util <= _IDLE_UTIL else "working"
    for occupant in here:
        yield gpu, None, occupant.user, use, size / len(here)


def _grantees(cluster: Cluster, node: Node) -> dict[str | None, float]:
    """Return each user's fraction of the node's granted but unused GPUs."""
    queue = cluster.queues.of_node(node.name)
    unused: Counter[str | None] = Counter()
    for job in queue.on_node.get(node.name, ()) if queue else ():
        unused[job.user] += job.gpus[node.name] or 0
    for gpu in node.gpus:
        users = (
            (cluster.runs[o.run].user if o.run in cluster.runs else o.user, o.slice)
            for o in gpu.occupants
            if _computes(o)
        )
        unused.subtract(user for user, _ in set(users))
    unused = +unused
    return {user: count / unused.total() for user, count in unused.items()} or {None: 1.0}
