"""Builders for a scheduler's `jobs` events, to play on a `Timeline`."""


def job(job_id="7", user="ana", state="running", gpus=1, **more):
    return {"id": job_id, "user": user, "state": state, "gpus": {"gpu1": gpus}} | more


def polling(line, *jobs, reason=None):
    """A callback for `play` that reports these jobs. `reason` takes gpu1 out of service."""
    return lambda: line.send("jobs", node="head", jobs=list(jobs), nodes={"gpu1": reason})
