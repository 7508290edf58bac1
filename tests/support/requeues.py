"""Plays the bot's side of a requeue or a drain, against a real scheduler."""

import time

from collectors.config import CollectorSettings
from collectors.requests import DrainNode, RequeueJob
from collectors.schedulers.poller import JobPoller
from tests.support.processes import until


def poller(run):
    return JobPoller(CollectorSettings(scheduler="auto"), run, time.time)


async def drain(run, node, reason):
    """Returns a new collector's answer."""
    return await poller(run).drain(DrainNode(id="1", run=node, expires=0, reason=reason))


class KilledError(BaseException):
    """The collector has died, so nothing in it may catch this."""


class Restart:
    """One restart of a job. Each request meets a new collector, which remembers nothing."""

    def __init__(self, run, job, user="nobody", avoid=()):
        self.run, self.attempt = run, ""
        self._fields = {"job": job, "user": user, "avoid": list(avoid)}
        self._run_began = time.time()

    async def ask(self, step, run=None):
        request = RequeueJob(
            id="1",
            run="run",
            expires=0,
            step=step,
            run_age_s=time.time() - self._run_began,
            attempt=self.attempt,
            **self._fields,
        )
        answer = await poller(run or self.run).requeue(request)
        answer.model_dump_json()  # it must be able to travel
        return answer

    async def finish(self, *steps):
        """Repeats each step until it is done, and returns the last one's `Requeue`."""
        for step in steps:
            progress = await self._repeat(step, self.run)
            if step == "check":
                self.attempt = progress.attempt
        return progress

    async def finish_despite_kills(self, step, changes):
        """Finishes a step, killing the collector once after each command that `changes` picks."""
        seen = set()

        async def dying(argv, env, timeout):
            result = await self.run(argv, env, timeout)
            if changes(argv) and tuple(argv) not in seen:
                seen.add(tuple(argv))
                raise KilledError
            return result

        progress = await self._repeat(step, dying)
        assert seen
        return progress

    async def _repeat(self, step, run):
        answers = []

        async def done():
            try:
                answers.append(answer := await self.ask(step, run))
            except KilledError:
                return False
            assert not answer.refusal, answer
            return answer.requeue and answer.requeue.done and answer.requeue

        return await until(done, 60, what=lambda: answers[-1:])

    async def refusal(self, step):
        """Repeats a step until it is refused, and returns the reason."""

        async def refused():
            answer = await self.ask(step)
            assert not (answer.requeue and answer.requeue.done), answer
            return answer.refusal

        return await until(refused, 60)
