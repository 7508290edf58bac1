"""Checks the NATS servers, by connecting as a collector would and as the bot would."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from nats import errors
from nats.js.errors import APIError, NotFoundError

from bot.doctor.result import Result, counted, note, ok, problem, problem_from
from collectors.link import frames
from collectors.link.nats import wire
from collectors.link.nats.access import Access
from collectors.link.nats.session import NatsError, Session, connected, reason
from collectors.link.nats.stream import (
    STORAGE_SETTINGS,
    NoStorageError,
    create_stream,
    reduced_size,
)

_CLIENT_NAME = "gpuward doctor"
_REPLY_TIMEOUT_S = 3.0
_TRIAL_STREAM = f"{wire.STREAM}_DOCTOR"
_TRIAL_SUBJECT = "gpuward.doctor"
_FOR_MORE_ROOM = f"To keep more events during an outage, raise {STORAGE_SETTINGS}"


async def check_as_collector(access: Access, node: str) -> AsyncIterator[Result]:
    """Check that NATS stores this node's events, and that a bot answers through NATS."""
    try:
        async with connected(access, _CLIENT_NAME, wire.subject(wire.INBOX, node)) as session:
            results = await session.run(partial(_probe_link, session, node))
    except NatsError as error:
        results = [problem_from("link", error)]
    for result in results:
        yield result


async def check_as_bot(access: Access) -> AsyncIterator[Result]:
    """Check that JetStream has room for the event stream, and that its replicas are up to date."""
    try:
        async with connected(access, _CLIENT_NAME, wire.BOT_INBOX, needs_api=True) as session:
            result = await session.run(partial(_check_stream, session))
    except NatsError as error:
        result = problem_from("nats", error)
    yield result


async def _probe_link(session: Session, node: str) -> list[Result]:
    """Use each subject that a collector uses, without affecting the node's real collector.

    The probe sends a ping, because a hello would claim the node's name. The batch of events that
    it publishes is empty.
    """
    await session.client.subscribe(wire.subject(wire.REQUESTS, node, "doctor"))
    await session.client.publish(wire.subject(wire.ANSWERS, node, "doctor"))
    ping = frames.Ping(sent=0).model_dump_json().encode()
    stored, answered = await asyncio.gather(
        _is_answered(session, wire.subject(wire.EVENTS, node), wire.pack([])),
        _is_answered(session, wire.subject(wire.HELLO, node), ping),
    )
    where = f"NATS at {session.server}"
    if not stored:
        fix = "Start the bot, which creates the stream. Check that a majority of servers are up."
        return [problem("link", f"{where} has no working stream {wire.STREAM}.", fix)]
    results = [ok("link", f"{where} stores the events of {node}.")]
    if not answered:
        text = "No bot answers through NATS, so events wait in the stream."
        results.append(note("link", text, "Start the bot with server.nats_url set."))
    return results


async def _is_answered(session: Session, subject: str, data: bytes) -> bool:
    """Send a request, and return whether a reply came that is not a JetStream error."""
    try:
        reply = await session.client.request(subject, data, _REPLY_TIMEOUT_S)
    except (errors.NoRespondersError, TimeoutError):
        return False
    return not reply.data.startswith(b'{"error"')


async def _check_stream(session: Session) -> Result:
    where = f"NATS at {session.server}"
    try:
        try:
            stream = await session.jetstream.stream_info(wire.STREAM)
        except NotFoundError:
            return await _check_room(session, where)
    except (APIError, TimeoutError) as error:
        fix = "Enable JetStream on the servers, and check that a majority of them are up."
        return problem("nats", f"{where} cannot store events: {reason(error)}.", fix)
    replicas = stream.cluster.replicas if stream.cluster else None
    lagging = [peer.name or "?" for peer in replicas or [] if peer.offline or not peer.current]
    if lagging:
        text = f"The stream {wire.STREAM} is not up to date on {', '.join(lagging)}."
        return note("nats", text, "Check those servers.")
    copies = counted(stream.config.num_replicas or 1, "replica")
    if size := reduced_size(stream):
        text = f"{where} keeps the stream {wire.STREAM}, with {copies} of only {size}."
        return note("nats", text, f"{_FOR_MORE_ROOM}, and then the stream's max_bytes.")
    return ok("nats", f"{where} keeps the stream {wire.STREAM}, with {copies}.")


async def _check_room(session: Session, where: str) -> Result:
    """Find how large a stream the bot would get, by creating an empty one and deleting it.

    JetStream tells a client its account's limits, but not those of the servers.
    """
    await _delete_trial_stream(session)  # left by a doctor that was killed
    try:
        trial = await create_stream(session.jetstream, _TRIAL_STREAM, _TRIAL_SUBJECT)
    except NoStorageError:
        text = f"{where} has no room for the stream {wire.STREAM}."
        return problem("nats", text, f"Raise {STORAGE_SETTINGS}.")
    await _delete_trial_stream(session)
    if size := reduced_size(trial):
        text = f"{where} has no room for 1 GiB, so the stream {wire.STREAM} will hold {size}."
        return note("nats", text, f"{_FOR_MORE_ROOM}.")
    return ok("nats", f"{where} has JetStream. The bot will create the stream {wire.STREAM}.")


async def _delete_trial_stream(session: Session) -> None:
    with suppress(NotFoundError):
        await session.jetstream.delete_stream(_TRIAL_STREAM)
