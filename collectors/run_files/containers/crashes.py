"""Reads why a container has failed, from the log that the kubelet keeps after its exit.

This is the only reading of a container that fails before it uses a GPU, as of an import error.
"""

import time
from collections.abc import Iterable
from contextlib import suppress

from collectors.common.units import MINUTE
from collectors.events import RunError
from collectors.logs.messages import is_complaint, last_message
from collectors.logs.reader import LogReader
from collectors.run_files.containers.find import ended_container_logs
from collectors.run_files.containers.records import last_output
from collectors.run_files.ending import as_error
from collectors.schedulers.kubernetes.pods import Pod

_KEEP_S = 10 * MINUTE
_MAX_CONTAINERS = 32  # the latest ones, since every heartbeat carries them


class ContainerCrashes:
    """The last errors of the containers that have lately failed in this node's GPU pods."""

    def __init__(self, node: str) -> None:
        self.errors: dict[str, RunError | None] = {}  # as in `HeartbeatEvent.container_errors`
        self._node = node

    def update(self, pods: Iterable[Pod]) -> None:
        """Read the log of each container that has failed since the last call. This may block."""
        since = time.time() - _KEEP_S
        local = (pod for pod in pods if pod.node == self._node and pod.gpus != 0)
        stops = sorted(
            (stop.time, stop.container)
            for pod in local
            for stop in pod.stops
            if stop.container and stop.time > since
        )
        errors = {key: self.errors.get(key) for _, key in stops[-_MAX_CONTAINERS:]}
        for key, log in ended_container_logs(errors.keys() - self.errors.keys()).items():
            with suppress(OSError):
                errors[key] = _error_in(last_output(log))
        self.errors = errors


def _error_in(output: bytes) -> RunError | None:
    reader = LogReader()
    reader.feed(output)
    reading = reader.reading(final=True)
    if reading.error:
        return as_error(reading.error)
    message = last_message(reading.messages)
    if message and is_complaint(message):
        return RunError(kind="exit_status", text=f"Its last message: {message}")
    return None
