"""The NATS servers, as a collector and as the bot would use them."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from nats import errors
from nats.js.errors import APIError, NotFoundError

from bot.doctor.result import Result, counted, note, ok, problem, problem_from
from collectors.link import frames
from collectors.link.nats import wire
from collectors.link.nats.access import Access
from collectors.link.nats.session import NatsError, Session, connected, reason

_NAME = "gpuward doctor"
_ANSWER_S = 3.0


async def check_as_collector(access: Access, node: str) -> AsyncIterator[Result]:
    try:
        async with connected(access, _NAME, wire.subject(wire.INBOX, node)) as session:
            results = await session.run(partial(_knock, session, node))
    except NatsError as error:
        results = [problem_from("link", error)]
    for result in results:
        yield result


async def check_as_bot(access: Access) -> AsyncIterator[Result]:
    try:
        async with connected(access, _NAME, wire.BOT_INBOX, needs_api=True) as session:
            result = await session.run(partial(_stream, session))
    except NatsError as error:
        result = problem_from("nats", error)
    yield result


async def _knock(session: Session, node: str) -> list[Result]:
    """It sends no hello, which would claim the node's name, and its message holds no event."""
    await session.client.subscribe(wire.subject(wire.REQUESTS, node, "doctor"))
    await session.client.publish(wire.subject(wire.ANSWERS, node, "doctor"))
    ping = frames.Ping(sent=0).model_dump_json().encode()
    stored, answered = await asyncio.gather(
        _is_answered(session, wire.subject(wire.EVENTS, node), wire.pack([])),
        _is_answered(session, wire.subject(wire.HELLO, node), ping),
    )
    where = f"NATS at {session.server}"
    if not stored:
        mend = "Start the bot, which creates it, and check that most of the servers are up."
        return [problem("link", f"{where} has no working stream {wire.STREAM}.", mend)]
    results = [ok("link", f"{where} stores the events of {node}.")]
    if not answered:
        text = "No bot answers through NATS, so events wait in the stream."
        results.append(note("link", text, "Start it, with server.nats_url set."))
    return results


async def _is_answered(session: Session, subject: str, data: bytes) -> bool:
    try:
        reply = await session.client.request(subject, data, _ANSWER_S)
    except (errors.NoRespondersError, TimeoutError):
        return False
    return not reply.data.startswith(b'{"error"')


async def _stream(session: Session) -> Result:
    where = f"NATS at {session.server}"
    try:
        stream = await session.jetstream.stream_info(wire.STREAM)
    except NotFoundError:
        return ok("nats", f"{where} has JetStream. The bot will create the stream {wire.STREAM}.")
    except (APIError, TimeoutError) as error:
        mend = "Enable jetstream on its servers, and check that most of them are up."
        return problem("nats", f"{where} cannot keep events: {reason(error)}.", mend)
    replicas = (stream.cluster and stream.cluster.replicas) or []
    if lagging := [each.name or "?" for each in replicas if each.offline or not each.current]:
        text = f"The stream {wire.STREAM} is not up to date on {', '.join(lagging)}."
        return note("nats", text, "Check those servers.")
    copies = counted(stream.config.num_replicas or 1, "replica")
    return ok("nats", f"{where} keeps the stream {wire.STREAM}, with {copies}.")
