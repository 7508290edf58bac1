"""`POST /v1/events`."""

import io
import json
import time

import aiohttp
import pytest

from bot.http.sockets import short_name
from tests.support.processes import until

MIB = 2**20


def line(**fields):
    event = {"type": "progress", "time": time.time(), "node": "box", "run": "a", "step": 1}
    return json.dumps(event | fields, ensure_ascii=False)


async def post(hub, body, token="publish"):
    data = io.BytesIO(body) if isinstance(body, bytes) else body
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as session:
        response = await session.post(f"{hub.url}/v1/events", data=data)
        return response.status, await response.json()


async def applied(hub):
    """The events so far, known to be all of them by one that is sent last."""
    await post(hub, line(run="last"))
    await until(lambda: hub.events and hub.events[-1].run == "last")
    return hub.events[:-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_file_as_people_save_it_is_applied(hub, encoding):
    lines = [line(type="run", name="é\u2028"), "", line(type="later"), " ", line(time=5, new=1)]
    reply = await post(hub, "\r\n".join(lines).encode(encoding))
    assert reply == (200, {"accepted": 2, "ignored": 1})
    run, progress = await applied(hub)
    assert (run.name, progress.time) == ("é\u2028", 5)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        pytest.param({"step": "many"}, "field `step`", id="wrong-type"),
        pytest.param({"time": 1.8e12}, "field `time`", id="milliseconds"),
        pytest.param({"time": 9e10}, "field `time`", id="far-ahead"),
        pytest.param({"type": "gpu", "gpus": [{}]}, "field `gpus.0.index`", id="nested"),
        pytest.param('{"time": 1}', "field `type`", id="no-type"),
        pytest.param('{"type": ', "Invalid JSON", id="cut-short"),
        pytest.param("[" * 100_000, "Invalid JSON", id="deep"),
        pytest.param("[]", "Input should be", id="no-object"),
    ],
)
async def test_a_bad_line_is_named_and_nothing_is_applied(hub, bad, named):
    text = bad if isinstance(bad, str) else line(**bad)
    status, reply = await post(hub, f"{line()}\n\n{text}\n{line()}")
    assert (status, reply["error"].startswith(f"line 3: {named}")) == (400, True), reply
    assert "line 1" not in reply["error"]
    assert await applied(hub) == []


async def test_nobody_speaks_for_a_node_with_a_collector_even_while_it_is_away(hub, dial):
    link = dial()
    await until(lambda: "gpu2" in hub.bus.collectors)
    link.task.cancel()
    await until(lambda: not hub.bus.collectors)
    status, reply = await post(hub, f"{line()}\n{line(node='gpu2')}")
    assert (status, reply["error"].startswith("line 2: field `node`: gpu2")) == (409, True)
    assert await applied(hub) == []


async def test_each_token_opens_its_own_routes_and_the_socket_needs_none(hub):
    assert [(await post(hub, line(), token))[0] for token in ("admin", "", "é")] == [401] * 3
    async with aiohttp.ClientSession(headers={"Authorization": "Bearer publish"}) as session:
        assert (await session.get(f"{hub.url}/v1/runs")).status == 401
    with short_name(hub.config.server.socket_path) as name:
        async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(name)) as session:
            await session.post("http://bot/v1/events", data=line(step=7))
    assert [event.step for event in await applied(hub)] == [7]


async def test_the_limit_is_16_mib_whether_or_not_the_length_is_given(hub):
    body = line().encode().ljust(16 * MIB)

    async def chunks():
        yield body
        yield b" "

    assert [(await post(hub, each))[0] for each in (body + b" ", chunks(), body)] == [413, 413, 200]
    assert len(await applied(hub)) == 1


async def test_more_events_than_the_queue_holds_arrive_in_order(hub):
    await post(hub, "\n".join(line(step=step) for step in range(12_000)).encode())
    assert [event.step for event in await applied(hub)] == list(range(12_000))


async def test_secrets_are_masked(hub):
    error = {"kind": "traceback", "text": "401 for https://ana:hunter2@hub/x"}
    lines = [
        line(type="run", command="python train.py --api_key hunter2 --lr 3"),
        line(type="error", error=error),
        line(type="run_ended", error=error),
    ]
    await post(hub, "\n".join(lines))
    run, *errors = await applied(hub)
    assert run.command == "python train.py --api_key *** --lr 3"
    assert [each.error.text for each in errors] == ["401 for https://ana:***@hub/x"] * 2


async def test_secrets_in_job_names_are_masked(hub):
    names = ["sweep_3", "db_pass=hunter2", "a long and harmless name"]
    jobs = [{"id": name[:1], "name": name, "user": "ana", "state": "pending"} for name in names]
    await post(hub, line(type="jobs", jobs=jobs))
    (queue,) = await until(lambda: hub.of_type("jobs"))
    assert [job.name for job in queue.jobs] == [names[0], "db_pass=***", names[2]]
