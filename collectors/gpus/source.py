"""Where GPU samples come from."""

import asyncio
import time
from contextlib import suppress
from typing import Protocol

from collectors.events import Gpu, Health, Record
from collectors.host.children import python_module

_RETRY_S = 30.0
_MOST_ANSWER_BYTES = 16 * 1024 * 1024


class Sample(Record):
    health: Health
    gpus: list[Gpu] | None = None  # None: nothing is known about them


class GpuSource(Protocol):
    async def sample(self) -> Sample: ...

    async def close(self) -> None: ...


class NvmlSource:
    """Samples the driver through a child process, which is replaced when it hangs or fails."""

    def __init__(self, *, watch_xids: bool, timeout_s: float, retry_s: float = _RETRY_S) -> None:
        self._command = [*python_module("collectors.gpus.nvml"), *["--watch-xids"] * watch_xids]
        self._timeout_s, self._retry_s = timeout_s, retry_s
        self._child: asyncio.subprocess.Process | None = None
        self._failure: Sample | None = None
        self._retry_at = 0.0
        self._known: dict[int, Gpu] = {}
        self._turn = asyncio.Lock()

    async def sample(self) -> Sample:
        async with self._turn:
            try:
                return await self._sample()
            except asyncio.CancelledError:
                await self.close()  # or its late answer would pass for the next sample
                raise

    async def _sample(self) -> Sample:
        # A child stuck in the driver may outlive SIGKILL. Starting more would pile them up.
        stuck = self._child is not None and self._child.returncode is None
        if self._failure and (stuck or time.monotonic() < self._retry_at):
            return self._failure
        sample = await self._ask()
        if sample.health.state != "ok":
            # pynvml never unloads the library, so only a new process sees a mended driver.
            await self.close()
            self._failure, self._retry_at = sample, time.monotonic() + self._retry_s
            return sample
        self._failure = None
        return Sample(health=sample.health, gpus=self._named(sample.gpus or []))

    async def _ask(self) -> Sample:
        try:
            if self._child is None or self._child.returncode is not None:
                self._child = await asyncio.create_subprocess_exec(
                    *self._command,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    limit=_MOST_ANSWER_BYTES,
                )
            assert self._child.stdin and self._child.stdout
            self._child.stdin.write(b"\n")
            async with asyncio.timeout(self._timeout_s):
                return Sample.model_validate_json(await self._child.stdout.readline())
        except TimeoutError:
            detail = f"The driver did not answer within {self._timeout_s:g}s"
            return Sample(health=Health(state="hung", detail=detail))
        except (OSError, ValueError):
            return Sample(health=Health(state="blind", detail="The driver's reader crashed"))

    def _named(self, gpus: list[Gpu]) -> list[Gpu]:
        """A lost GPU may not give its own UUID or name."""
        answering = {gpu.index: gpu for gpu in gpus if gpu.uuid}
        # Indexes shift when a GPU goes, and no two GPUs may share a UUID.
        uuids = {gpu.uuid for gpu in answering.values()}
        silent = {index: gpu for index, gpu in self._known.items() if gpu.uuid not in uuids}
        self._known = silent | answering
        return [
            gpu.model_copy(update={"uuid": known.uuid, "name": gpu.name or known.name})
            if not gpu.uuid and (known := self._known.get(gpu.index))
            else gpu
            for gpu in gpus
        ]

    async def close(self) -> None:
        if self._child and self._child.returncode is None:
            with suppress(ProcessLookupError, TimeoutError):
                self._child.kill()
                await asyncio.wait_for(self._child.wait(), 1)
