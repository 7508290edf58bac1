"""Works out which of its nodes a Slurm job could do without.

Slurm accepts a list of excluded nodes that leaves a job nowhere to run, and has no command that
tests one. A node therefore counts as avoidable only if a spare one is at least as well equipped.
"""

from collections.abc import Sequence

from collectors.schedulers.commands import parsing
from collectors.schedulers.names import expand_hosts
from collectors.schedulers.slurm_job import SlurmJob
from collectors.schedulers.slurm_nodes import SlurmNode


class Spares:
    """The nodes that could replace those on which a job last ran."""

    def __init__(
        self, job: SlurmJob, ran_on: str, excluded: str, nodes: dict[str, SlurmNode]
    ) -> None:
        """`ran_on` and `excluded` are lists in Slurm's notation. `nodes` are by short name."""
        with parsing("squeue"):
            self._ran_on = expand_hosts(ran_on)
            self._required = set(expand_hosts(job.required_nodes))
            taken = {*self._ran_on, *expand_hosts(excluded)}
        self._job, self._nodes = job, nodes
        # A job in a reservation can use only that reservation's nodes, which are unknown here.
        self._spares = [
            name
            for name, node in ({} if job.in_reservation else nodes).items()
            if name not in taken and node.takes_jobs and node.partitions & {*job.partitions}
        ]

    def avoidable(self) -> list[str]:
        """Return each of the job's nodes that it could do without, if it kept the others."""
        return [name for name in self._ran_on if self._replacement(name, self._spares)]

    def choose(self, wanted: Sequence[str]) -> list[str]:
        """Return those of `wanted` that can all be excluded together. Earlier ones come first."""
        known = [name for name in dict.fromkeys(wanted) if name in self._nodes]
        spares = [name for name in self._spares if name not in known]
        chosen = []
        for name in known:
            if name not in self._ran_on and name not in self._required:
                chosen.append(name)
            elif replacement := self._replacement(name, spares):
                spares.remove(replacement)
                chosen.append(name)
        return chosen

    def _replacement(self, name: str, spares: list[str]) -> str | None:
        if name in self._required or (node := self._nodes.get(name)) is None:
            return None
        return next(
            (spare for spare in spares if self._can_replace(self._nodes[spare], node)), None
        )

    def _can_replace(self, spare: SlurmNode, node: SlurmNode) -> bool:
        if self._job.has_constraint and not spare.features >= node.features:
            return False
        return all(spare.resources.get(name, 0) >= count for name, count in node.resources.items())
