"""Reads Slurm's nodes in detail, drains them, and undoes gpuward's own drains."""

import re
from dataclasses import dataclass

from collectors.requests import RefusedError
from collectors.schedulers.base import SchedulerError
from collectors.schedulers.names import short_host
from collectors.schedulers.slurm_commands import SlurmCommands
from collectors.schedulers.slurm_output import closed_state

_COLUMNS = (
    "NodeList",
    "PartitionName",
    "StateLong",
    "Reason",
    "User",
    "CPUs",
    "Memory",
    "Gres",
    "Features",
)
# A drain is gpuward's if its reason begins with this.
_OWN_REASON = "gpuward: "
_NO_RIGHTS = "Invalid user id"


@dataclass(frozen=True)
class SlurmNode:
    """One node, as sinfo lists it in all its partitions."""

    name: str  # as Slurm spells it, perhaps with a domain
    partitions: frozenset[str]
    state: str
    reason: str  # why it is drained or down, or ""
    reason_by: str  # the account that gave the reason
    resources: dict[str, int]  # its CPUs, its memory and each generic resource, such as gpu:a100
    features: frozenset[str]

    @property
    def takes_jobs(self) -> bool:
        return closed_state(self.state) is None

    @property
    def is_drained(self) -> bool:
        return self.state.startswith("drain")

    @property
    def has_own_reason(self) -> bool:
        return self.reason.startswith(_OWN_REASON)


async def list_nodes(slurm: SlurmCommands) -> dict[str, SlurmNode]:
    """Return the nodes by short name."""
    nodes: dict[str, SlurmNode] = {}
    for cells in await slurm.table(_COLUMNS, "sinfo", "--all", "--Node"):
        name, partition, state, reason, user, cpus, memory, gres, features = cells
        earlier = nodes.get(short_host(name))
        # `gpu:a100:4(S:0-1)` is 4 of `gpu:a100`.
        counts = re.findall(r"([^,]+):([0-9]+)", f"cpus:{cpus},memory:{memory},{_bare(gres)}")
        nodes[short_host(name)] = SlurmNode(
            name=name,
            partitions=frozenset([partition, *(earlier.partitions if earlier else ())]),
            state=state,
            reason="" if reason in ("none", "(null)") else reason,
            reason_by=user,
            resources={resource: int(count) for resource, count in counts},
            features=frozenset(features.split(",")) - {"(null)"},
        )
    return nodes


def _bare(gres: str) -> str:
    return re.sub(r"\([^)]*\)", "", gres)


async def drain(slurm: SlurmCommands, name: str, reason: str) -> str:
    """Drain a node, unless that would overwrite someone else's reason. Return what was done."""
    node = await _node(slurm, name)
    if node.reason and not node.has_own_reason:
        if node.is_drained:
            raise RefusedError(
                f"Slurm already has {name} {_described(node)}, and gpuward leaves that as it is"
            )
        if not node.reason.lower().startswith("not responding"):
            raise RefusedError(
                f"Slurm has {name} {_described(node)}, and a drain would overwrite that reason. "
                f"To drain it anyway, run `scontrol update NodeName={node.name} State=DRAIN "
                "Reason=...`"
            )
    # scontrol drops a quote at the end of a reason.
    text = " ".join(reason.replace('"', "'").split())
    await _update(slurm, node, "State=DRAIN", f"Reason={_OWN_REASON}{text or 'no reason given'}")
    note = f"Slurm starts no more jobs on {name}. Those that are running go on."
    if node.reason and not node.has_own_reason:
        return f"{note} Its reason was: {node.reason}."
    return note


async def undrain(slurm: SlurmCommands, name: str) -> str:
    """Undo gpuward's drain of a node, and refuse to undo another. Return what was done."""
    node = await _node(slurm, name)
    if node.reason and not node.has_own_reason:
        raise RefusedError(
            f"Slurm has {name} {_described(node)}, which is not gpuward's drain. "
            f"To undo it, run `scontrol update NodeName={node.name} State=RESUME`"
        )
    if not node.reason:
        return f"{name} is not drained in Slurm, so there was nothing to undo."
    # RESUME would also return a node that has gone down meanwhile.
    await _update(slurm, node, "State=UNDRAIN")
    return f"{name} is no longer drained in Slurm."


async def _node(slurm: SlurmCommands, name: str) -> SlurmNode:
    # Only a name that Slurm lists reaches scontrol, which would read others as `ALL` or a range.
    if node := (await list_nodes(slurm)).get(short_host(name)):
        return node
    raise RefusedError(
        f"Slurm has no node named {name}. If Slurm calls it something else, set `collector.node` "
        "to its NodeName"
    )


def _described(node: SlurmNode) -> str:
    return f"{node.state} by {node.reason_by} ({node.reason})"


async def _update(slurm: SlurmCommands, node: SlurmNode, *settings: str) -> None:
    try:
        await slurm.ask("scontrol", "update", f"NodeName={node.name}", *settings)
    except SchedulerError as error:
        if _NO_RIGHTS not in str(error):
            raise
        raise RefusedError(
            "Slurm lets only its administrators drain nodes, and gpuward's account is not one. "
            "Run the collector as root, or ask an administrator"
        ) from error
