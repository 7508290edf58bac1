"""How a diagnosis reaches Slack, from collectors whose answers the tests control."""

import asyncio

import pytest

from bot.alerts.alert import Diagnosis
from bot.diagnosis import diagnoser
from collectors.requests import Answer, Diagnostics, RankSample
from tests.support.processes import until
from tests.support.timeline import Timeline

SUSPECT = "Suspect: rank 2 on gpu1 differs from the other 3."


class Collector:
    """Reports that rank 2 of 4 is elsewhere, once `may_answer` is set."""

    def __init__(self):
        self.requests, self.failures, self.may_answer = [], 0, asyncio.Event()

    async def __call__(self, request):
        self.requests.append(request)
        await self.may_answer.wait()
        if len(self.requests) <= self.failures:
            return Answer(id=request.id, failure="it is busy")
        ranks = [RankSample(pid=n, rank=n, places=[str(n == 2)] * 4) for n in range(4)]
        return Answer(id=request.id, glimpse=Diagnostics(ranks=ranks))


@pytest.fixture
async def collector(team, monkeypatch):
    monkeypatch.setattr(diagnoser, "_HOLD_S", 60)
    await team.start()
    team.bot.bus.attach("gpu1", collector := Collector())
    await team.train()
    return collector


async def test_the_first_post_waits_to_name_the_suspect(team, collector):
    await team.delivered()
    assert collector.requests == []
    await team.hang()
    (request,) = await until(lambda: collector.requests)
    assert (request.compare_ranks, request.with_code, request.with_log) == (True, False, False)
    await asyncio.sleep(0.3)
    collector.may_answer.set()
    alert = await team.slack.wait_for("has stalled")
    await team.delivered()
    assert [SUSPECT in revision.text for revision in alert.revisions] == [True]
    assert [m for m in team.slack.messages if "Suspect" in m.text] == [alert]


async def test_a_late_answer_gives_an_edit_and_a_reply(team, collector, monkeypatch):
    monkeypatch.setattr(diagnoser, "_HOLD_S", 0.1)
    await team.hang()
    alert = await team.slack.wait_for("has stalled")
    collector.may_answer.set()
    await team.slack.wait_for(SUSPECT, thread_ts=alert.ts)
    assert [SUSPECT in revision.text for revision in alert.revisions] == [False, True]


async def test_a_node_that_failed_is_asked_once_more(team, collector, monkeypatch):
    monkeypatch.setattr(diagnoser, "_RETRY_AFTER_S", 0.3)
    collector.failures = 1
    collector.may_answer.set()
    await team.hang()
    await team.slack.wait_for(f"^(?!.*has stalled).*{SUSPECT}")
    (alert,) = team.posted("has stalled")
    assert SUSPECT in alert.text and "it is busy" not in alert.text


async def test_samples_are_discarded_if_the_run_moves_meanwhile(team, collector):
    await team.hang()
    await until(lambda: collector.requests)
    await team.send("progress", run="train", step=2)
    await until(lambda: team.engine.cluster.runs["train"].training.step == 2)
    collector.may_answer.set()
    assert "Suspect" not in (await team.slack.wait_for("has stalled")).text


async def test_a_storm_of_stalls_is_not_diagnosed_run_by_run(team, collector):
    pairs = [(f"node{n}", f"run{n}") for n in range(30)]
    for node, run in pairs:
        team.bot.bus.attach(node, collector)
        await team.send("run", node, run=run, user="ana", name=run, started=team.time - 3600)
        await team.send("progress", node, run=run, step=1)
        await team.sample(node, [run])
    await team.hang(*pairs)
    await team.slack.wait_for("30 runs have stalled")
    assert len(collector.requests) < team.engine.config.alerts.storm_size


@pytest.mark.parametrize(("rank", "kept"), [(1, True), (2, False)])
def test_a_rank_that_only_the_gpus_point_to_gives_way_to_the_suspect(rank, kept):
    line = Timeline()
    run = line.start(gpus=(0, 1, 2))
    line.season(run)
    run.hang(["spin", "idle", "spin"])
    line.play(minutes=25)
    (alert,) = line.engine.alerts
    assert "(rank 1)" in line.text
    diagnosis = Diagnosis(f"Suspect: rank {rank} on gpu1 is stopped.", rank)
    line.keep(line.engine.note_diagnosis(alert, diagnosis, reply=False))
    assert diagnosis.suspect in line.text
    assert ("(rank 1)" in line.text) == kept
