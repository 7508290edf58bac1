"""What `JobPoller` does for any client when it is asked for a requeue or a drain."""

import asyncio
import time

from collectors.config import CollectorSettings
from collectors.events import Job
from collectors.requests import DrainNode, Requeue, RequeueJob
from collectors.schedulers import poller as poller_module
from collectors.schedulers.base import NO_SCHEDULER, Queue
from collectors.schedulers.commands import local_command
from collectors.schedulers.poller import JobPoller

DRAIN = DrainNode(id="1", run="gpu1", expires=0, reason="fan")
RELEASE = RequeueJob(id="1", run="r", expires=0, step="release", job="7", user="ana", run_age_s=9)


class Listing:
    """A client that has only the released methods."""

    name = "pbs"

    async def queue(self, user=None):
        return Queue([Job(id="7", user="ana", state="running", logs=["/old"])], {})


class Slow(Listing):
    def __init__(self):
        self.calls, self.may_answer = 0, asyncio.Event()

    async def requeue(self, request, now):
        self.calls += 1
        await self.may_answer.wait()
        return Requeue(done=True, logs=["/new"])


def poller_of(client, monkeypatch):
    async def find(*_):
        return client

    monkeypatch.setattr(poller_module, "find_scheduler", find)
    return JobPoller(CollectorSettings(), local_command, time.time)


async def test_a_client_without_the_new_methods_is_a_refusal(monkeypatch):
    poller = poller_of(Listing(), monkeypatch)
    assert "pbs cannot requeue" in (await poller.requeue(RELEASE)).refusal
    assert "pbs cannot drain" in (await poller.drain(DRAIN)).refusal


async def test_so_is_no_scheduler():
    poller = JobPoller(CollectorSettings(scheduler="none"), local_command, time.time)
    assert (await poller.requeue(RELEASE)).refusal == NO_SCHEDULER
    assert (await poller.drain(DRAIN)).refusal == NO_SCHEDULER


async def test_a_repeat_does_not_overlap_a_slow_step_and_the_old_log_is_dropped(monkeypatch):
    poller = poller_of(client := Slow(), monkeypatch)
    await poller.poll()
    first = asyncio.create_task(poller.requeue(RELEASE))
    await asyncio.sleep(0.01)
    assert not (await poller.requeue(RELEASE)).requeue.done
    assert poller.logs_of("7", 0) == ["/old"]
    client.may_answer.set()
    assert (await first).requeue.done and client.calls == 1
    assert poller.logs_of("7", 0) == ["/new"]
