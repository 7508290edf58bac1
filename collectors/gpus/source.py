"""Provides GPU samples to the collector."""

import asyncio
import os
import time
from contextlib import suppress
from typing import Protocol

from collectors.events import Gpu, Health, Record
from collectors.host.children import python_module

_RETRY_S = 30.0
_MAX_ANSWER_BYTES = 16 * 1024 * 1024
# Docker makes the first file in each container, and Podman the second.
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST")
_CONTAINER_REMEDY = (
    "This container has probably lost access to its GPUs, as after `systemctl daemon-reload`. "
    "Restart it. To prevent this, give it the GPUs through CDI: `--device nvidia.com/gpu=all`"
)


class Sample(Record):
    """The driver's health and the state of every GPU at one moment."""

    health: Health
    gpus: list[Gpu] | None = None  # None if the GPUs could not be read


class GpuSource(Protocol):
    """Something that samples this node's GPUs."""

    async def sample(self) -> Sample:
        """Take a sample. A driver failure is reported in `health`, not raised."""

    async def close(self) -> None: ...


class NvmlSource:
    """Samples the driver through a child process, which is replaced when it hangs or fails."""

    def __init__(self, *, watch_xids: bool, timeout_s: float, retry_s: float = _RETRY_S) -> None:
        self._command = python_module("collectors.gpus.nvml")
        if watch_xids:
            self._command.append("--watch-xids")
        self._timeout_s, self._retry_s = timeout_s, retry_s
        self._child: asyncio.subprocess.Process | None = None
        self._failure: Sample | None = None
        self._retry_at = 0.0
        self._last_identified: dict[int, Gpu] = {}
        self._lock = asyncio.Lock()

    async def sample(self) -> Sample:
        async with self._lock:
            try:
                return await self._sample()
            except asyncio.CancelledError:
                await self.close()  # the child's late answer must not be read as the next sample
                raise

    async def _sample(self) -> Sample:
        # A child stuck in the driver may outlive SIGKILL. Wait for it to exit, since new
        # children would only get stuck too.
        stuck = self._child is not None and self._child.returncode is None
        if self._failure and (stuck or time.monotonic() < self._retry_at):
            return self._failure
        sample = await self._query_child()
        if sample.health.state != "ok":
            # pynvml never unloads the library, so only a new process sees a fixed driver.
            await self.close()
            sample = _with_remedy(sample)
            self._failure, self._retry_at = sample, time.monotonic() + self._retry_s
            return sample
        self._failure = None
        return Sample(health=sample.health, gpus=self._fill_in_identities(sample.gpus or []))

    async def _query_child(self) -> Sample:
        try:
            if self._child is None or self._child.returncode is not None:
                self._child = await asyncio.create_subprocess_exec(
                    *self._command,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    limit=_MAX_ANSWER_BYTES,
                )
            assert self._child.stdin and self._child.stdout
            self._child.stdin.write(b"\n")
            async with asyncio.timeout(self._timeout_s):
                return Sample.model_validate_json(await self._child.stdout.readline())
        except TimeoutError:
            detail = f"The driver did not answer within {self._timeout_s:g}s"
            return Sample(health=Health(state="hung", detail=detail))
        except (OSError, ValueError):
            detail = "The process that reads the driver crashed"
            return Sample(health=Health(state="blind", detail=detail))

    def _fill_in_identities(self, gpus: list[Gpu]) -> list[Gpu]:
        """Give a lost GPU, which may not report its UUID or name, the ones it had before."""
        identified = {gpu.index: gpu for gpu in gpus if gpu.uuid}
        # Indexes shift when a GPU disappears. Forget the old index of a UUID that is reported
        # again, or two GPUs could end up sharing the UUID.
        uuids = {gpu.uuid for gpu in identified.values()}
        unidentified = {
            index: gpu for index, gpu in self._last_identified.items() if gpu.uuid not in uuids
        }
        self._last_identified = unidentified | identified
        filled = []
        for gpu in gpus:
            if not gpu.uuid and (known := self._last_identified.get(gpu.index)):
                gpu = gpu.model_copy(update={"uuid": known.uuid, "name": gpu.name or known.name})
            filled.append(gpu)
        return filled

    async def close(self) -> None:
        """Kill the child process. A later sample starts a new one."""
        if self._child and self._child.returncode is None:
            with suppress(ProcessLookupError, TimeoutError):
                self._child.kill()
                await asyncio.wait_for(self._child.wait(), 1)


def _with_remedy(sample: Sample) -> Sample:
    """In a container, add the usual cause and the remedy to NVML's "Unknown Error"."""
    health = sample.health
    if health.detail != "Unknown Error" or not _in_container():
        return sample
    return Sample(health=Health(state=health.state, detail=f"{health.detail}. {_CONTAINER_REMEDY}"))


def _in_container() -> bool:
    has_file = any(map(os.path.exists, _CONTAINER_FILES))
    return has_file or any(map(os.environ.get, _CONTAINER_VARIABLES))
