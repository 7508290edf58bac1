"""One connection to NATS. Its owner calls again when it breaks, and so knows what was lost."""

import asyncio
import os
import random
import re
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NoReturn, TypeVar

from nats import errors
from nats.aio.client import Client, RawCredentials
from nats.js import api
from nats.js.errors import APIError, NotFoundError

from collectors.link import frames
from collectors.link.nats import wire
from collectors.link.nats.access import Access
from collectors.link.nats.keys import Identity
from collectors.link.tls import OUT_OF_DATE, distrust
from collectors.settings import ConfigError
from collectors.units import DAY

T = TypeVar("T")

BROKEN = (errors.Error, OSError)
STRANDED_S = 20.0  # longer than an election

_CONNECT_S, _CLOSE_S, _API_S = 3, 0.5, 3.0
_STREAM_BYTES = 2**30
_STREAM_AGE_S = 7 * DAY
_REFUSED = re.compile("authorization violation|authentication (expired|revoked)")
_NO_ENTRY = re.compile("alert.(bad.certificate|certificate|unknown.ca)")
_NOT_CLUSTERED = 10074  # JetStream's code for "replicas > 1 not supported"


class NatsError(ConnectionError):
    """The text says what is wrong and how to mend it, and holds no credentials."""

    def __init__(self, topic: str, text: str, *, is_setting: bool = False) -> None:
        super().__init__(text)
        self.topic, self.is_setting = topic, is_setting


class Session:
    def __init__(self, access: Access, server: str, *, needs_api: bool) -> None:
        self.client, self.server = Client(), server
        self.jetstream = self.client.jetstream(timeout=_API_S)
        self._access, self._needs_api = access, needs_api
        self._error: Exception | None = None
        self._broken = asyncio.Event()
        self._failing_since: float | None = None

    async def run(self, *loops: Callable[[], Awaitable[T]]) -> T:
        """Until one of them returns or raises, or the connection breaks."""
        every: list[Callable[[], Awaitable[T]]] = [self._watch, *loops]
        tasks = [asyncio.ensure_future(loop()) for loop in every]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return next(task for task in tasks if task in done).result()

    async def ensure_stream(self) -> api.StreamInfo:
        """One that exists is left as its operator made it."""
        with suppress(NotFoundError):
            return await self.jetstream.stream_info(wire.STREAM)
        config = api.StreamConfig(
            name=wire.STREAM,
            subjects=[f"{wire.EVENTS}.*"],
            storage=api.StorageType.FILE,
            max_bytes=_STREAM_BYTES,
            max_age=_STREAM_AGE_S,
        )
        try:
            return await self.jetstream.add_stream(config, num_replicas=3)
        except APIError as error:
            if error.err_code != _NOT_CLUSTERED:
                raise
        return await self.jetstream.add_stream(config, num_replicas=1)

    def note_stream_works(self) -> None:
        self._failing_since = None

    def note_stream_failure(self, text: str) -> None:
        """Raises `NatsError` once another server should be tried: this one may be cut off."""
        self._failing_since = self._failing_since or time.monotonic()
        if len(self._access.servers) > 1 and time.monotonic() - self._failing_since > STRANDED_S:
            raise NatsError("stream", text)

    async def open(self, name: str, inbox: str) -> None:
        access = self._access
        try:
            identity = access.load_keys()
        except ConfigError as error:
            raise NatsError("keys", str(error), is_setting=True) from None
        try:
            await self.client.connect(
                self.server,
                name=name,
                inbox_prefix=inbox,
                user=access.user,
                password=access.password,
                token=access.token,
                user_credentials=_as_creds(identity) if identity and identity.jwt else None,
                nkeys_seed_str=identity.seed if identity and not identity.jwt else None,
                tls=access.tls,
                error_cb=self._note_error,
                closed_cb=self._note_closed,
                connect_timeout=_CONNECT_S,
                ping_interval=int(frames.PING_S),
                # Even so it tries a first connection again, by default for two minutes.
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
            )
        except BROKEN as error:
            raise self.explain(self._error or error) from None
        self._error = None
        heed_cancellation()

    async def close(self) -> None:
        # A dead peer's full buffers would hold up the goodbye.
        with suppress(*BROKEN):
            async with asyncio.timeout(_CLOSE_S):
                await self.client.close()

    def explain(self, error: Exception) -> NatsError:
        if isinstance(error, NatsError):
            return error
        names, where, said = self._access.names, f"NATS at {self._access}", str(error).lower()
        if isinstance(error, errors.AuthorizationError) or _REFUSED.search(said):
            mend = f"Check {names.user} and {names.password}, {names.token}, or {names.creds_file}."
            return NatsError("login", f"{where} refused the credentials. {mend}", is_setting=True)
        if denied := re.search(r'permissions violation for (\w+) to "?([^\s"]+)', said):
            text = (
                f"{where} does not allow this user a {denied[1]} to {denied[2]}. "
                "Give it the permissions in docs/nats.md, under the name in collector.node."
            )
            return NatsError("permission", text, is_setting=True)
        if isinstance(error, ssl.SSLCertVerificationError):
            text = distrust(self.server, error, names.ca_file)
            return NatsError("certificate", text, is_setting=error.verify_code not in OUT_OF_DATE)
        if isinstance(error, ssl.SSLError) and _NO_ENTRY.search(said):
            mend = f"Set {names.cert} to one that its authority has signed, and is in date."
            text = f"{where} wants a client certificate, or another one. {mend}"
            return NatsError("client", text, is_setting=True)
        if isinstance(error, errors.SecureConnWantedError):
            mend = f"Set it up there, or use nats:// and no {names.ca_file}."
            return NatsError("tls", f"{where} does not offer TLS. {mend}", is_setting=True)
        mend = f"Check {names.url}, and that the servers are up."
        return NatsError("down", f"Cannot reach {where}: {reason(error)}. {mend}")

    async def _watch(self) -> NoReturn:
        await self._broken.wait()
        raise self.explain(self._error or ConnectionError("it closed the connection"))

    async def _note_error(self, error: Exception) -> None:
        said = str(error).lower()
        if "permissions violation" not in said:
            self._error = self._error if self._broken.is_set() else error
        elif self._needs_api or "$js.api" not in said:
            self._error = error
            self._broken.set()

    async def _note_closed(self) -> None:
        self._broken.set()


@asynccontextmanager
async def connected(
    access: Access, name: str, inbox: str, *, needs_api: bool = False, avoiding: str | None = None
) -> AsyncIterator[Session]:
    """To any server that answers. What goes wrong, in the block too, is raised as `NatsError`."""
    failures: list[NatsError] = []
    shuffled = random.sample(access.servers, len(access.servers))
    for server in sorted(shuffled, key=lambda server: server == avoiding):
        session = Session(access, server, needs_api=needs_api)
        try:
            try:
                await session.open(name, inbox)
            except NatsError as error:
                failures.append(error)
                continue
            try:
                yield session
            except BROKEN as error:
                raise session.explain(error) from None
            return
        finally:
            await session.close()
            heed_cancellation()
    raise max(failures, key=lambda failure: failure.topic != "down")


def _as_creds(identity: Identity) -> RawCredentials:
    return RawCredentials(
        f"-----BEGIN NATS USER JWT-----\n{identity.jwt}\n"
        f"-----BEGIN USER NKEY SEED-----\n{identity.seed}\n"
    )


def heed_cancellation() -> None:
    """nats-py uses `wait_for`, which before Python 3.12 may swallow a cancellation."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


def reason(error: Exception) -> str:
    match error:
        case TimeoutError():
            return "no answer"
        case errors.StaleConnectionError() | errors.ConnectionClosedError():
            return "it closed the connection"
        case APIError():
            return error.description or "JetStream is not enabled, or has no leader"
        case OSError(errno=int(number)) if number > 0 and not isinstance(error, ssl.SSLError):
            return os.strerror(number)
    return " ".join(str(error).removeprefix("nats: ").split()) or type(error).__name__
