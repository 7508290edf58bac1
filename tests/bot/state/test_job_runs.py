"""A job that holds GPUs is one run, from its start to its one ending."""

import json
from types import SimpleNamespace

import pytest

from bot.commands.lookup import find_run
from bot.config import Config
from bot.engine import Engine, EngineState
from bot.ingest.admission import note_collector
from bot.replay import replay
from tests.support.jobs import job
from tests.support.timeline import START, Timeline

ERROR = {"kind": "traceback", "text": "ModuleNotFoundError: No module named 'flash_attn'"}


class Site(Timeline):
    """A node with a collector, and a head node that polls a queue with one job in it."""

    def __post_init__(self):
        super().__post_init__()
        for name in ("gpu1", "head"):
            note_collector(self.engine.cluster, name, self.now)
        self.jobs = []
        self.wait(1)

    def wait(self, minutes):
        self.play(minutes, self.poll)

    def poll(self):
        self.send("jobs", node="head", jobs=self.jobs, nodes={"gpu1": None})

    def submit(self, **fields):
        self.jobs = [job(gpus=3, name="llama", started=self.now, logs=["/j/7.out"]) | fields]

    def job_becomes(self, state, **fields):
        self.jobs[0] |= {"state": state} | fields

    def about_job(self, kind, node="gpu1", **fields):
        """Send an event from a collector that reads the job's log."""
        started = self.jobs[0]["started"]
        if kind == "run":
            fields |= {"user": "ana", "job": "7", "started": started, "before_gpus": True}
        self.send(kind, SimpleNamespace(node=node, id=f"{node}:job:7:{started:.0f}"), **fields)

    @property
    def live(self):
        return [run for run in self.engine.cluster.runs.values() if run.ended_at is None]

    @property
    def titles(self):
        return [each.card.title for each in self.messages]


@pytest.fixture
def site():
    return Site({"rules": {"stall": {"after": 120}, "overuse": {"enabled": False}}})


def test_a_job_is_listed_from_the_queue_alone_and_its_failure_is_told_once(site):
    site.heartbeat = {"runs": []}
    site.submit()
    site.wait(90)
    assert [(run.name, run.job, run.hosts) for run in site.live] == [("llama", "7", ["gpu1"])]
    assert site.titles == []
    site.job_becomes("failed")
    site.wait(90)
    assert (site.live, site.alerts) == ([], ["failed fired"])


@pytest.mark.parametrize(
    "fields", [{"gpus": {"gpu1": 0}}, {"gpus": {"gpu1": None}}, {"gpus": {"unwatched": 2}}]
)
def test_a_job_without_watched_gpus_is_no_run(site, fields):
    site.submit(**fields)
    site.wait(1)
    assert site.live == []
    site.job_becomes("failed")
    site.wait(2)
    assert site.titles == []


def test_a_job_that_pauses_after_a_progress_bar_has_not_stalled(site):
    site.submit()
    site.about_job("run")
    for step in range(1, 20):
        site.about_job("progress", step=step, total_steps=100)
        site.wait(1 / 6)
    site.wait(120)
    assert (site.live[0].training.step, site.titles) == (19, [])


def test_a_training_takes_the_place_and_id_of_its_job_but_not_its_error(site):
    site.submit()
    site.wait(1)
    (first,) = site.live
    site.about_job("run")
    site.about_job("error", error=ERROR)
    run = site.start(job="7")
    site.about_job("run_ended", outcome="cancelled")
    site.about_job("progress", step=5)
    site.about_job("run")
    site.wait(5)
    (training,) = site.live
    assert (training.id, training.error, len(training.gpus)) == (first.id, None, 1)
    assert find_run(site.engine.cluster, first.id) is training
    site.end(run, "failed", error=ERROR)
    site.job_becomes("failed")
    site.wait(5)
    assert (site.alerts, len(site.titles)) == (["failed fired"], 1)


def test_nothing_is_said_between_or_after_trainings_however_long_the_job_lasts(site):
    site.submit()
    for name in ("seed1", "seed2"):
        site.wait(1)
        run = site.start(name, job="7")
        site.wait(6)
        site.end(run, "finished")
        site.wait(90)
        site.about_job("run")  # as after a restart of its collector
        assert site.live == []
    site.job_becomes("finished")
    site.wait(5)
    assert ["has finished" in title for title in site.titles] == [True, True]


@pytest.mark.parametrize(("minutes", "alerts"), [(0, []), (5, ["failed fired"])])
def test_a_job_that_fails_well_after_its_training_finished_is_told(site, minutes, alerts):
    site.submit()
    run = site.start(job="7")
    site.wait(6)
    site.end(run, "finished")
    site.wait(minutes)
    site.job_becomes("failed")
    site.wait(5)
    assert site.alerts == alerts


@pytest.mark.parametrize(
    ("state", "minutes", "about", "alerts"),
    [
        ("failed", 0, {}, ["failed fired"]),
        ("time_limit", 5, {}, ["failed fired"]),
        ("time_limit", 5, {"interactive": True}, []),
        ("finished", 0, {}, []),
    ],
)
def test_a_job_that_fails_after_its_training_exited_with_0_is_told_once(
    site, state, minutes, about, alerts
):
    site.submit()
    run = site.start(job="7", **about)
    site.wait(6)
    site.end(run, "finished", exit_code=0)
    site.wait(minutes)
    site.job_becomes(state)
    site.wait(2)
    cluster = site.engine.cluster
    stored = EngineState(list(cluster.nodes.values()), list(cluster.runs.values()))
    site.engine = Engine(site.config, site.now, stored)
    site.wait(90)
    assert site.alerts == alerts


def test_a_brief_check_of_the_gpus_does_not_hide_the_jobs_failure(site):
    site.submit()
    site.end(site.start("check", job="7"))
    site.wait(3)
    site.job_becomes("failed")
    site.wait(3)
    assert (site.alerts, len(site.titles)) == (["failed fired"], 1)


def test_a_log_that_looks_finished_leaves_the_ending_to_the_scheduler(site):
    site.submit()
    site.about_job("run")
    site.wait(6)
    site.about_job("run_ended", outcome="finished")
    site.wait(3)  # the job is completing
    assert site.titles == []
    site.job_becomes("failed")
    site.wait(1 / 6)
    assert (site.alerts, len(site.titles)) == (["failed fired"], 1)


@pytest.mark.parametrize("log_is_read", [False, True])
def test_a_job_that_lived_between_two_polls_is_told_once(site, log_is_read):
    site.submit(state="failed", gpus={"gpu1": None}, had_gpus=True)
    site.wait(1 / 3)
    for _ in range(2 * log_is_read):
        site.about_job("run", node="head", from_afar=True)
        site.about_job("run_ended", node="head", outcome="failed", error=ERROR)
    site.wait(5)
    assert (site.alerts, site.live) == (["failed fired"], [])
    assert "on gpu1" in site.text and ("flash_attn" in site.text) == log_is_read


def test_a_job_that_failed_before_the_bot_started_is_no_news(site):
    site.submit(state="failed", started=site.now - 200)
    site.wait(5)
    assert site.titles == []


def test_each_attempt_of_a_requeued_job_is_a_run(site):
    site.submit()
    site.wait(6)
    site.submit()
    site.wait(2)
    assert [run.started for run in site.live] == [site.jobs[0]["started"]]
    assert ["requeued" in title for title in site.titles] == [True]


def test_a_run_from_a_collector_that_names_no_jobs_is_not_listed_twice(site):
    site.submit()
    site.wait(1)
    run = site.start()
    site.wait(1)
    assert [each.name for each in site.live] == ["train"]
    site.end(run, "failed", error=ERROR)
    site.job_becomes("failed")
    site.wait(5)
    assert site.alerts == ["failed fired"]


@pytest.mark.parametrize("polls", [True, False])
def test_a_restarted_bot_keeps_the_run_only_if_a_queue_comes(site, polls):
    site.heartbeat = {"runs": []}
    site.submit()
    site.wait(1)
    cluster, ids = site.engine.cluster, [run.id for run in site.live]
    state = EngineState(list(cluster.nodes.values()), list(cluster.runs.values()))
    site.engine = Engine(site.config, site.now, state)
    site.play(1)
    (site.wait if polls else site.play)(10)
    assert [run.id for run in site.live] == (ids if polls else [])
    assert not any("llama" in title for title in site.titles)


@pytest.mark.parametrize("trains", [False, True])
def test_a_replay_reports_a_jobs_failure_once(trains):
    def events(now):
        state = "running" if now < 200 else "failed"
        yield {"type": "gpu", "gpus": [{"index": 0}]}
        yield {"type": "jobs", "jobs": [job(state=state, started=START, logs=["/j/7.out"])]}
        if trains and now == 50:
            yield {"type": "run", "run": "r", "user": "ana", "job": "7", "started": START + now}
        if trains and now == 190:
            yield {"type": "run_ended", "run": "r", "outcome": "failed", "error": ERROR}

    lines = (
        json.dumps({"time": START + now, "node": "gpu1"} | event)
        for now in range(0, 400, 10)
        for event in events(now)
    )
    changes = [(each.alert.rule, each.what) for _, each in replay(lines, Config(), print)]
    assert changes == [("failed", "fired")]
