"""One connection to NATS, as used by a collector or by the bot.

nats-py's automatic reconnection is turned off. The caller opens a new session when one breaks, and
so knows when messages may have been lost.
"""

import asyncio
import logging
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

from collectors.common.settings import ConfigError
from collectors.link import frames
from collectors.link.nats import wire
from collectors.link.nats.access import Access
from collectors.link.nats.keys import Identity
from collectors.link.nats.stream import STORAGE_SETTINGS, create_stream, reduced_size
from collectors.link.tls import CERTIFICATE_DATE_ERRORS, certificate_error_text

log = logging.getLogger(__name__)

T = TypeVar("T")

CONNECTION_ERRORS = (errors.Error, OSError)  # what a NATS call raises if it fails or times out
# After the stream has failed on one server for this long, another server is tried. This is longer
# than JetStream takes to elect a leader.
SWITCH_SERVER_AFTER_S = 20.0

_CONNECT_TIMEOUT_S = 3
_CLOSE_TIMEOUT_S = 0.5
_API_TIMEOUT_S = 3.0
_CREDENTIALS_REFUSED = re.compile("authorization violation|authentication (expired|revoked)")
_CLIENT_CERTIFICATE_REFUSED = re.compile("alert.(bad.certificate|certificate|unknown.ca)")


class NatsError(ConnectionError):
    """A NATS connection has failed. The message gives the cause and the fix, and no credentials.

    `topic` names the kind of failure, so that each kind is logged only once. `is_setting` is true
    if the likely cause is a wrong setting rather than an outage.
    """

    def __init__(self, topic: str, text: str, *, is_setting: bool = False) -> None:
        super().__init__(text)
        self.topic, self.is_setting = topic, is_setting


class Session:
    """A NATS client for one server, which turns every failure into a `NatsError`.

    With `needs_api`, being denied the JetStream API ends the session. A collector can do without
    that API, which it uses only to create a missing stream.
    """

    def __init__(self, access: Access, server: str, *, needs_api: bool) -> None:
        self.client, self.server = Client(), server
        self.jetstream = self.client.jetstream(timeout=_API_TIMEOUT_S)
        self._access, self._needs_api = access, needs_api
        self._error: Exception | None = None
        self._broken = asyncio.Event()
        self._failing_since: float | None = None

    async def run(self, *loops: Callable[[], Awaitable[T]]) -> T:
        """Run `loops` concurrently until one returns or raises, and pass on its result.

        Raises `NatsError` if the connection breaks first. The remaining loops are cancelled.
        """
        all_loops: list[Callable[[], Awaitable[T]]] = [self._raise_when_broken, *loops]
        tasks = [asyncio.ensure_future(loop()) for loop in all_loops]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return next(task for task in tasks if task in done).result()

    async def ensure_stream(self) -> api.StreamInfo:
        """Create the stream if it is missing, and return its info. An existing one is unchanged."""
        with suppress(NotFoundError):
            return await self.jetstream.stream_info(wire.STREAM)
        stream = await create_stream(self.jetstream, wire.STREAM, f"{wire.EVENTS}.*")
        if size := reduced_size(stream):
            log.warning(
                "Created the stream %s with %s, since JetStream has no room for 1 GiB. To keep "
                "more events during an outage, raise %s, and then the stream's max_bytes.",
                wire.STREAM,
                size,
                STORAGE_SETTINGS,
            )
        return stream

    def note_stream_works(self) -> None:
        """Record a successful use of the stream, which resets `note_stream_failure`'s timer."""
        self._failing_since = None

    def note_stream_failure(self, text: str) -> None:
        """Record a failed use of the stream.

        Raises `NatsError` with `text` after `SWITCH_SERVER_AFTER_S` of failures, if there is
        another server to try. This server may be cut off from the rest of its cluster.
        """
        self._failing_since = self._failing_since or time.monotonic()
        if (
            len(self._access.servers) > 1
            and time.monotonic() - self._failing_since > SWITCH_SERVER_AFTER_S
        ):
            raise NatsError("stream", text)

    async def open(self, name: str, inbox: str) -> None:
        """Connect as the client `name`, with replies under `inbox`, or raise `NatsError`."""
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
                connect_timeout=_CONNECT_TIMEOUT_S,
                ping_interval=int(frames.PING_S),
                allow_reconnect=False,
                # Even without reconnection, nats-py by default retries the first connection for
                # two minutes.
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
            )
        except CONNECTION_ERRORS as error:
            raise self.explain(self._error or error) from None
        self._error = None
        raise_if_cancelled()

    async def close(self) -> None:
        # Without a timeout, closing would block on a full send buffer if the server is dead.
        with suppress(*CONNECTION_ERRORS):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self.client.close()

    def explain(self, error: Exception) -> NatsError:
        """Convert an error into a `NatsError` that gives the cause and the fix."""
        if isinstance(error, NatsError):
            return error
        names, where = self._access.names, f"NATS at {self._access}"
        message = str(error).lower()
        if isinstance(error, errors.AuthorizationError) or _CREDENTIALS_REFUSED.search(message):
            fix = f"Check {names.user} and {names.password}, {names.token}, or {names.creds_file}."
            return NatsError("login", f"{where} refused the credentials. {fix}", is_setting=True)
        if denied := re.search(r'permissions violation for (\w+) to "?([^\s"]+)', message):
            text = (
                f"{where} does not allow this user a {denied[1]} to {denied[2]}. "
                "Give it the permissions in docs/nats.md, under the name in collector.node."
            )
            return NatsError("permission", text, is_setting=True)
        if isinstance(error, ssl.SSLCertVerificationError):
            text = certificate_error_text(self.server, error, names.ca_file)
            return NatsError(
                "certificate", text, is_setting=error.verify_code not in CERTIFICATE_DATE_ERRORS
            )
        if isinstance(error, ssl.SSLError) and _CLIENT_CERTIFICATE_REFUSED.search(message):
            fix = f"Set {names.cert} to an unexpired one, from an authority that NATS trusts."
            text = f"{where} needs a valid client certificate. {fix}"
            return NatsError("client", text, is_setting=True)
        if isinstance(error, errors.SecureConnWantedError):
            fix = f"Turn on TLS on the server, or use nats:// and remove {names.ca_file}."
            return NatsError("tls", f"{where} does not offer TLS. {fix}", is_setting=True)
        fix = f"Check {names.url}, and that the servers are up."
        return NatsError("down", f"Cannot reach {where}: {reason(error)}. {fix}")

    async def _raise_when_broken(self) -> NoReturn:
        await self._broken.wait()
        raise self.explain(self._error or ConnectionError("it closed the connection"))

    async def _note_error(self, error: Exception) -> None:
        """Record an error that nats-py reports in the background."""
        message = str(error).lower()
        if "permissions violation" not in message:
            if not self._broken.is_set():  # otherwise keep the error that broke the session
                self._error = error
        elif self._needs_api or "$js.api" not in message:
            # NATS keeps the connection open after denying a subject, so the session is ended here.
            self._error = error
            self._broken.set()

    async def _note_closed(self) -> None:
        self._broken.set()


@asynccontextmanager
async def connected(
    access: Access, name: str, inbox: str, *, needs_api: bool = False, avoiding: str | None = None
) -> AsyncIterator[Session]:
    """Yield a session with the first server that accepts a connection.

    The servers are tried in random order, with `avoiding` last. A connection error is raised as
    `NatsError`, even if it happens inside the `async with` block.
    """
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
            except CONNECTION_ERRORS as error:
                raise session.explain(error) from None
            return
        finally:
            await session.close()
            raise_if_cancelled()
    # A specific failure, such as refused credentials, is more useful than "cannot reach".
    raise max(failures, key=lambda failure: failure.topic != "down")


def _as_creds(identity: Identity) -> RawCredentials:
    """Format an identity as the text of a .creds file, in the form that nats-py can parse."""
    return RawCredentials(
        f"-----BEGIN NATS USER JWT-----\n{identity.jwt}\n"
        f"-----BEGIN USER NKEY SEED-----\n{identity.seed}\n"
    )


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if the current task has been cancelled but is still running.

    nats-py uses `asyncio.wait_for`, which before Python 3.12 may swallow a cancellation.
    """
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


def reason(error: Exception) -> str:
    """Return a short phrase that describes a NATS or network error."""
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
