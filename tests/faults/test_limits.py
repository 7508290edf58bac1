"""What the limits refuse, and the real use that they must not."""

import asyncio
import io
import json
from types import SimpleNamespace

import pytest

from benchmarks.fleet import SimulatedNode
from bot.app import running
from bot.config import Config
from bot.http import publishing
from bot.ingest import admission, limits
from collectors.events import (
    BadEventError,
    Gpu,
    GpuEvent,
    GpuProcess,
    Job,
    JobsEvent,
    RunEvent,
    parse_event,
)
from collectors.link.backlog import Backlog
from collectors.link.frames import MAX_BYTES
from collectors.link.truncate import truncate_jobs_event
from tests.faults.parts import Publisher, post, session_with
from tests.support.processes import until


@pytest.fixture
async def bot(tmp_path):
    config = Config(server={"state_dir": tmp_path}, collector={"enabled": False})
    async with running(config) as started:
        yield SimpleNamespace(state_dir=tmp_path, cluster=started.bus.engine.cluster)


async def publish(bot, *events):
    lines = (each if isinstance(each, str) else json.dumps(each) for each in events)
    status, reply = await post(bot, "/v1/events", io.BytesIO("\n".join(lines).encode()))
    return status, reply.get("error")


def event(kind="run", node="box", **fields):
    return Publisher(None, node).event(kind, **{"run": "a"} | fields)


def nested(depth):
    return json.loads("[" * depth + "1" + "]" * depth)


@pytest.mark.parametrize(
    ("make", "limit", "said"),
    [
        (lambda n: event(name="é" * n), 4096, "field `name`: over 4,096 characters"),
        (lambda n: event(logs=["x" * n]), 4096, "field `logs.0`: over 4,096 characters"),
        (lambda n: event("run_ended", metrics={"k" * n: 1}), 4096, "field `metrics`: a key of"),
        (lambda n: event(pids=[1] * n), 4096, "field `pids`: over 4,096 items"),
        (lambda n: event(later=nested(n - 1)), 16, "field `later`: nested over 16 deep"),
        (lambda n: event("gpu", gpus=[{"index": i} for i in range(n)]), 256, "field `gpus`: over"),
        (lambda n: event(command="x " * 500 * n), 1048, "the event is over 1 MiB"),
    ],
)
async def test_each_limit_is_reached_and_not_passed(bot, make, limit, said):
    status, error = await publish(bot, event(node="first"), make(limit + 1))
    assert (status, error.startswith(f"line 2: {said}")) == (400, True), error
    assert await publish(bot, make(limit)) == (200, None)
    await until(lambda: bot.cluster.nodes)
    assert list(bot.cluster.nodes) == ["box"]


@pytest.mark.parametrize(("count", "said"), [(120_001, "120,000 items"), (2_000_000, "objects")])
async def test_a_flood_of_empty_jobs(bot, count, said):
    status, error = await publish(bot, event("jobs", jobs=[{}] * count))
    assert (status, said in error) == (400, True), error


def queue_of(count, name="finetune-llama-70b-lr3e-4"):
    """One job in ten is running."""
    folder = "/lustre/projects/language-models/users/ana/experiments/2031-sweep"
    jobs = [
        Job(
            id=str(30_000_000 + number),
            name=name,
            user="ana",
            state="pending" if number % 10 else "running",
            gpus={} if number % 10 else {f"gpu{number % 2048}": 8},
            logs=[f"{folder}/slurm-{number}.out", f"{folder}/slurm-{number}.err"],
            workdir=folder,
        )
        for number in range(count)
    ]
    return JobsEvent(time=1, node="head", jobs=jobs)


@pytest.mark.heavy
async def test_a_queue_of_50_000_jobs_and_a_node_of_64_gpus_are_real_use(bot):
    backlog, processes = Backlog(), [GpuProcess(pid=pid, run=f"r{pid}") for pid in range(48)]
    backlog.add(truncate_jobs_event(queue_of(50_000)))
    gpus = [Gpu(index=index, uuid=str(index), processes=processes) for index in range(64)]
    wide = GpuEvent(time=1, node="wide", gpus=gpus).model_dump_json()
    assert await publish(bot, backlog.after(-1)[0].line.decode(), wide) == (200, None)
    await until(lambda: "wide" in bot.cluster.nodes)
    assert [len(queue.jobs) for queue in bot.cluster.queues] == [50_000]
    assert len(bot.cluster.nodes["wide"].gpus) == 64


def test_a_queue_that_cannot_fit_loses_only_waiting_jobs():
    Backlog().add(sent := truncate_jobs_event(queue_of(20_000, name="x" * 1000)))
    jobs = parse_event(sent.model_dump_json()).jobs
    assert sum(job.state == "running" for job in jobs) == 2000 < len(jobs) < 20_000
    assert truncate_jobs_event(short := queue_of(1000)) == short


@pytest.mark.parametrize("kind", ["progress", "run_ended"])
async def test_nobody_speaks_of_a_collectors_run_under_another_nodes_name(bot, kind):
    await publish(bot, event(node="gpu1", run="a"))
    await until(lambda: "a" in bot.cluster.runs)
    bot.cluster.nodes["gpu1"].source = "collector"
    status, error = await publish(bot, event(kind, run="a"))
    assert (status, "it is a run of gpu1" in error) == (409, True)


async def test_publishers_create_only_so_many_nodes(bot, monkeypatch):
    monkeypatch.setattr(admission, "MAX_NODES", 3)
    beats = [event("heartbeat", node=name) for name in "abcd"]
    status, error = await publish(bot, *beats)
    assert (status, error.startswith("line 4: field `node`")) == (409, True)
    assert await publish(bot, *beats[:3], *beats[:3]) == (200, None)
    await until(lambda: len(bot.cluster.nodes) == 3)
    assert [(await publish(bot, each))[0] for each in beats] == [200, 200, 200, 409]


@pytest.mark.parametrize("limit", ["MAX_RUNS", "MAX_RUNS_ON_A_NODE"])
async def test_publishers_create_only_so_many_runs(bot, monkeypatch, limit):
    monkeypatch.setattr(admission, limit, 2)
    assert (await publish(bot, *(event(run=name) for name in "abc")))[0] == 409
    assert (await publish(bot, *(event(run=name) for name in "abab")))[0] == 200
    await until(lambda: len(bot.cluster.runs) == 2)
    by_process = event("gpu", gpus=[{"index": 0, "processes": [{"pid": 1, "run": "c"}]}])
    tries = [event("output", run="c"), by_process, event("output"), event("run_ended")]
    assert [(await publish(bot, each))[0] for each in tries] == [409, 409, 200, 200]


async def test_runs_that_end_leave_room_on_their_node(bot, monkeypatch):
    monkeypatch.setattr(admission, "MAX_RUNS_ON_A_NODE", 2)
    short_runs = (event(kind, run=name) for name in "abcd" for kind in ("run", "run_ended"))
    assert await publish(bot, *short_runs) == (200, None)


def test_the_pace_allows_a_burst_and_then_its_rate_even_if_the_clock_steps_back():
    pace = admission.RateLimiter()

    def admitted(now):
        return sum(not pace.wait_s(now) and not pace.spend() for _ in range(20_000))

    counts = [admitted(now) for now in (5000, 5001, 100, 101)]
    assert counts == pytest.approx([10_000, 1000, 0, 1000], abs=2)


def test_a_whole_backlog_with_the_longest_queue_is_within_the_burst():
    backlog, pace = Backlog(), admission.RateLimiter()
    while not backlog.dropped:
        backlog.add(RunEvent(time=1, node="a", run="a", command="x" * 4000))
    for size in [*(len(entry.line) for entry in backlog.after(-1)), MAX_BYTES]:
        pace.spend(size)
    assert pace.wait_s(0) == 0


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(json.dumps({"a": "]]", "b": [["]", nested(14)]], "c": "[["}), id="brackets"),
        pytest.param(json.dumps({"a": '"', "b": nested(16), "c": '"'}), id="quoted-nesting"),
        pytest.param(json.dumps({"name": 'say "it" ' * 500}), id="quotes"),
        pytest.param(json.dumps({"a": nested(15)}).replace("1", "[]"), id="empty-list"),
        pytest.param(json.dumps({"pids": [1] * 5000, "a": "\udc80"}), id="half-a-character"),
        *(json.dumps({"a" * n: "x" * 4097}) for n in (1, 1000, 2041, 2042, 2043)),
    ],
    ids=lambda line: len(line),
)
def test_no_excess_slips_past_the_quick_look(line):
    with pytest.raises(BadEventError):
        limits.check(line.encode())


@pytest.mark.parametrize(
    ("jobs", "more", "said"),
    [
        ([{}] * 120_001, {}, "`jobs`: over 120,000 items"),
        ([{}] * 5000 + [{"logs": [1] * 4097}], {}, "`jobs.5000.logs`: over 4,096 items"),
        ([{}] * 5000, {"later": [[[1]]] * 4097}, "`later`: over 4,096 items"),
        ([], {"later": [[1]] * 4097}, "`later`: over 4,096 items"),
    ],
)
def test_in_a_collectors_queue_only_the_list_of_jobs_may_be_long(jobs, more, said):
    line = json.dumps({"type": "jobs", "jobs": jobs} | more, separators=(",", ":"))
    with pytest.raises(BadEventError, match=said):
        limits.trimmed(line.encode())


def test_real_events_are_not_parsed_twice(monkeypatch):
    monkeypatch.delattr(limits, "from_json")
    sample = SimulatedNode(1, 0).gpus(1).model_dump_json()
    queue = queue_of(5000, name='an "array" [1,3] \\').model_dump_json()
    assert [limits.trimmed(line.encode()).decode() for line in (sample, queue)] == [sample, queue]


async def test_too_many_requests_are_told_when_to_return(bot, monkeypatch):
    monkeypatch.setattr(admission, "MESSAGES_PER_S", 0.001)
    assert await publish(bot, event()) == (200, None)
    async with session_with(bot) as session:
        response = await session.post("http://bot/v1/events", data=json.dumps(event()))
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert (await session.get("http://bot/v1/runs")).status == 200


async def test_slow_large_requests_hold_only_so_much_memory(bot, monkeypatch):
    monkeypatch.setattr(publishing, "MAX_BYTES_IN_FLIGHT", 1000)
    finish = asyncio.Event()

    async def slowly():
        yield b" " * 700
        await finish.wait()

    both = [asyncio.create_task(post(bot, "/v1/events", slowly())) for _ in range(2)]
    await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finish.set()
    assert sorted(status for status, _ in await asyncio.gather(*both)) == [200, 429]
    assert await publish(bot, " " * 1000) == (200, None)
