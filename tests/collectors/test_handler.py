"""Each type of request reaches its own handler. The runs here have no processes to signal."""

import asyncio
import time
from typing import Literal, get_args

import pytest

from collectors.config import CollectorSettings
from collectors.handler import _ROUTES, LatestSample, RequestHandler
from collectors.requests import (
    Answer,
    BaseRequest,
    CancelStep,
    DiagnosticsRequest,
    End,
    EndJob,
    PlanRestart,
    Prepare,
    Request,
    Signal,
    Verify,
)
from collectors.run_files.file_only import FileSource, WatchOptions
from collectors.run_files.followed import FollowedRuns

BASE = {"id": "r1", "run": "train", "expires": 1e12}
STEP = {**BASE, "cancel": "0123abcd"}
PREPARE = Prepare(**STEP, for_sigterm=False)
END_JOB = EndJob(**BASE, job="7", user="ana", asked_s_ago=0, pending=False, abruptly=False)


class Drain(BaseRequest):
    type: Literal["drain"] = "drain"


class Restart(CancelStep):
    type: Literal["restart"] = "restart"


class EndAndRequeue(End):
    type: Literal["end_and_requeue"] = "end_and_requeue"


class FakeJobs:
    async def end(self, request):
        return Answer(id=request.id, job_over=True)


@pytest.fixture
async def make_handler(tmp_path):
    """Makes handlers for a node that follows one file-only run, named `train`."""

    async def discard(events):
        pass

    log = tmp_path / "train.log"
    log.write_text("step 1/300 loss 0.5\n")
    runs = FollowedRuns("gpu1", (), discard, time.time)
    runs.update({"train": FileSource("train", time.time(), hints=WatchOptions(log=log))})
    runs.start_reads()
    await asyncio.wait([runs.live["train"].reading])

    def make(*, allow_cancel=True, knows_all_runs=True):
        settings = CollectorSettings(node="gpu1", allow_cancel=allow_cancel)
        sample = LatestSample(knows_all_runs)
        return RequestHandler(settings, tmp_path / "state", runs, FakeJobs(), sample, time.time)

    return make


def test_every_type_of_request_has_a_route():
    assert set(_ROUTES) == set(get_args(Request))


@pytest.mark.parametrize("allow_cancel", [True, False])
@pytest.mark.parametrize("unknown", [Drain(**BASE), Restart(**STEP), EndAndRequeue(**STEP)])
async def test_a_request_without_a_route_is_refused(make_handler, unknown, allow_cancel):
    await make_handler().answer(PREPARE)  # with this plan, a cancel step would succeed
    answer = await make_handler(allow_cancel=allow_cancel).answer(unknown)
    assert f"no handler for {type(unknown).__name__} requests" in answer.refusal
    assert answer.status is None


async def test_each_step_of_a_cancel_gets_its_own_answer(make_handler):
    handler = make_handler()
    assert "no record of this cancel" in (await handler.answer(Verify(**STEP))).refusal
    assert await handler.answer(PREPARE) == Answer(id="r1")
    assert await handler.answer(Signal(**STEP)) == Answer(id="r1")
    assert (await handler.answer(Verify(**STEP))).status.ranks_alive == 0
    assert (await handler.answer(End(**STEP))).status.processes_alive == 0
    assert (await handler.answer(END_JOB)).job_over


@pytest.mark.parametrize("step", [PREPARE, Signal(**STEP), Verify(**STEP), End(**STEP), END_JOB])
async def test_a_node_that_forbids_cancels_refuses_every_step(make_handler, step):
    answer = await make_handler(allow_cancel=False).answer(step)
    assert answer.refusal == "gpu1 is set to refuse cancels"


async def test_a_node_that_forbids_cancels_still_gives_diagnostics(make_handler):
    answer = await make_handler(allow_cancel=False).answer(DiagnosticsRequest(**BASE))
    assert answer.glimpse.lines == ["step 1/300 loss 0.5"]


async def test_an_unknown_run_counts_as_ended_only_once_all_runs_are_listed(make_handler):
    request = PREPARE.model_copy(update={"run": "other"})
    assert "not listed" in (await make_handler(knows_all_runs=False).answer(request)).failure
    assert "already ended" in (await make_handler().answer(request)).refusal


async def test_a_run_that_is_known_only_by_its_files_cannot_be_restarted(make_handler):
    assert "only its files" in (await make_handler().answer(PlanRestart(**BASE))).refusal


async def test_an_expired_request_is_not_carried_out(make_handler):
    handler = make_handler()
    assert "too late" in (await handler.answer(PREPARE.model_copy(update={"expires": 0}))).failure
    assert "no record of this cancel" in (await handler.answer(Verify(**STEP))).refusal
