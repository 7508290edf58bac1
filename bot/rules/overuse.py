"""`overuse`: someone uses more GPUs on a node than were granted to them, or leaves some unused.

Counts are compared, never indexes: the scheduler's order of devices need not be the driver's.
"""

from bot.rules.base import CLEAR, UNKNOWN, Finding, Moment, ShareRule, Verdict
from bot.state import phrases
from bot.state.jobs import JobInfo
from bot.state.node import Node, Occupant
from bot.state.run import Run
from collectors.settings import Duration
from collectors.units import format_duration, plural


class Overuse(ShareRule):
    after: Duration = 60
    unused_after: Duration = 1800

    def judge(self, share: tuple[Node, str], at: Moment) -> Finding:
        (node, user), cluster = share, at.cluster
        if not cluster.site.serves(user) or user in cluster.site.ignore_users:
            return CLEAR
        queue = cluster.queues.of_node(node.name)
        seen = node.sampled_s is not None and all(gpu.occupants_known for gpu in node.gpus)
        if not seen or queue is None or not queue.answering:
            return UNKNOWN
        jobs = [job for job in queue.on_node.get(node.name, ()) if job.user == user]
        grants = [job.gpus[node.name] for job in jobs]
        if None in grants or (queue.only_mine and not jobs) or any(j.shares_gpus for j in jobs):
            return UNKNOWN
        requested = sum(filter(None, grants))
        seats: dict[tuple[int, int | None], Occupant] = {}
        for gpu in node.gpus:
            for seat in sorted(gpu.workers, key=lambda each: -each.since_s):
                if seat.user == user and not cluster.runs[seat.run or ""].ignored:
                    seats[gpu.index, seat.slice] = seat
        counts = f"{len(seats)} used / {requested} requested"
        if len(seats) > requested:
            held_s = node.watched_s - sorted(seat.since_s for seat in seats.values())[requested]
            # A job that has only just started may not be in the scheduler's last answer.
            if queue.time <= (node.event_at or 0) - held_s:
                return UNKNOWN
            runs = [run for run in cluster.runs_on(node) if run.user == user and run.gpus]
            headline = f"{user} is using more GPUs than requested on {node.name}: {counts}"
            evidence = (*(_describe(run, node) for run in runs), _granted(jobs, node))
            return Finding(Verdict.BREACHED, headline, evidence, held_s, self.after, kind="over")
        # Behind a process whose owner is hidden may be this user's job.
        hidden = any(not s.run and not s.graphics for gpu in node.gpus for s in gpu.occupants)
        if len(seats) < requested and not hidden:
            unused = plural(requested - len(seats), "granted GPU")
            headline = f"{user} is leaving {unused} unused on {node.name}: {counts}"
            evidence = (
                _granted(jobs, node),
                f"It has been so for {format_duration(self.unused_after)}.",
            )
            return Finding(
                Verdict.BREACHED, headline, evidence, wait_s=self.unused_after, kind="under"
            )
        return Finding(Verdict.CLEAR, f"It is now {counts}.")


def _describe(run: Run, node: Node) -> str:
    here = phrases.gpus(use for use in run.gpus.values() if use.node == node.name)
    return f"{run.title}, {f'in job {run.job}' if run.job else 'outside any job'}, is on {here}."


def _granted(jobs: list[JobInfo], node: Node) -> str:
    grants = [f"{job.gpus[node.name]} to job {job.id}" for job in jobs]
    return f"Granted here: {phrases.listed(grants)}." if jobs else "They have no job on this node."
