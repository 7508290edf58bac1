"""Drains a Grid Engine host by disabling its queue instances, and undoes gpuward's own drains.

Grid Engine does not record who disabled a queue instance. gpuward therefore marks each one that it
disables with an empty host group, such as `@gpuward-drain.gpu.q.gpu1`.
"""

from collectors.requests import RefusedError
from collectors.schedulers.base import SchedulerError
from collectors.schedulers.commands import AskCommand
from collectors.schedulers.names import short_host

# qconf reads a new object only from a regular file.
_ADD_GROUP = """
file=$(mktemp) || exit
trap 'rm -f "$file"' EXIT
printf 'group_name %s\\nhostlist NONE\\n' "$1" >"$file" && qconf -Ahgrp "$file"
"""
_NO_RIGHTS = ("must be manager", "no permission", "no admin host")


class GridEngineDrain:
    """The queue instances of one host. Methods raise `RefusedError` or `SchedulerError`."""

    def __init__(self, ask: AskCommand, node: str, queue_states: dict[str, str]) -> None:
        """`queue_states` has the state letters of every queue instance in the cluster."""
        self._ask, self._node = ask, node
        # Only names that qstat lists reach qmod, which would read others as patterns.
        self._queues = [
            name for name in queue_states if short_host(name.partition("@")[2]) == short_host(node)
        ]
        self._disabled = [name for name in self._queues if "d" in queue_states[name]]
        if not self._queues:
            raise RefusedError(
                f"Grid Engine has no queue on a host named {node}. If it calls the host something "
                "else, set `collector.node` to that name"
            )

    async def drain(self) -> str:
        """Disable the instances that are enabled, and return what was done."""
        marked = await self._marked()
        others = self._disabled_by_others(marked)
        if not marked and self._disabled == self._queues:
            raise RefusedError(
                f"Grid Engine already has {others} disabled, and gpuward leaves that as it is"
            )
        for queue in self._queues:
            if queue not in self._disabled:
                if queue not in marked:
                    await self._change("sh", "-c", _ADD_GROUP, "sh", _group(queue))
                await self._change("qmod", "-d", queue)
        note = f"Grid Engine starts no more jobs on {self._node}. Those that are running go on."
        if others:
            return f"{note} Someone else had already disabled {others}; gpuward left that as it is."
        return note

    async def undrain(self) -> str:
        """Enable the instances that gpuward disabled, and return what was done."""
        marked = await self._marked()
        others = self._disabled_by_others(marked)
        if others and not marked:
            raise RefusedError(
                f"Grid Engine has {others} disabled, which is not gpuward's drain. "
                f"To undo it, run `qmod -e {others}`"
            )
        if not marked:
            return f"{self._node} is not disabled in Grid Engine, so there was nothing to undo."
        for queue in marked:
            await self._change("qmod", "-e", queue)
            await self._change("qconf", "-dhgrp", _group(queue))
        note = f"Grid Engine has enabled {','.join(marked)} again."
        return f"{note} Someone else disabled {others}, which stays so." if others else note

    async def _marked(self) -> list[str]:
        groups = (await self._ask("qconf", "-shgrpl", harmless="defined") or "").split()
        return [queue for queue in self._queues if _group(queue) in groups]

    def _disabled_by_others(self, marked: list[str]) -> str:
        return ",".join(queue for queue in self._disabled if queue not in marked)

    async def _change(self, *argv: str) -> None:
        try:
            await self._ask(*argv)
        except SchedulerError as error:
            if not any(words in str(error) for words in _NO_RIGHTS):
                raise
            raise RefusedError(
                f"Grid Engine refused ({str(error).partition(': ')[2]}). Run the collector as a "
                "Grid Engine manager on an administrative host, or ask a manager"
            ) from error


def _group(queue: str) -> str:
    return f"@gpuward-drain.{queue.replace('@', '.')}"
