"""`overuse`: someone uses more GPUs on a node than were granted to them, or leaves some unused.

The rule compares numbers of GPUs and never their indexes, because the scheduler and the driver may
number the devices differently.
"""

from functools import lru_cache

from bot.rules.base import CLEAR, UNKNOWN, EvalContext, Finding, ShareRule, Verdict
from bot.state.jobs import JobInfo
from bot.state.node import Node, Occupant
from bot.state.run import Run
from bot.text import phrases
from collectors.common.settings import Duration
from collectors.common.units import format_duration, plural


class Overuse(ShareRule):
    """Fires after `after` for too many GPUs in use, and after `unused_after` for too few."""

    after: Duration = 60
    unused_after: Duration = 1800

    def judge(self, share: tuple[Node, str], at: EvalContext) -> Finding:
        node, user = share
        cluster = at.cluster
        if not cluster.settings.includes_user(user) or user in cluster.settings.ignore_users:
            return CLEAR
        queue = cluster.queues.of_node(node.name)
        visible = all(gpu.occupants_known for gpu in node.gpus)
        if node.sampled_s is None or not visible or queue is None or not queue.answering:
            return UNKNOWN
        jobs = [job for job in queue.on_node.get(node.name, ()) if job.user == user]
        grants = [job.gpus[node.name] for job in jobs]
        if None in grants or (queue.only_mine and not jobs) or any(j.shares_gpus for j in jobs):
            return UNKNOWN
        requested = sum(filter(None, grants))
        # By GPU index and MIG slice, the user's occupant that has been there longest.
        used: dict[tuple[int, int | None], Occupant] = {}
        for gpu in node.gpus:
            for occupant in gpu.occupants:
                if occupant.user != user or not occupant.run or occupant.stray:
                    continue
                other = used.get(unit := (gpu.index, occupant.slice))
                is_first = other is None or occupant.since_s <= other.since_s
                if is_first and not cluster.runs[occupant.run].ignored:
                    used[unit] = occupant
        if len(used) == requested:
            return _within_grant(requested, requested)
        counts = _counts(len(used), requested)
        if len(used) > requested:
            # This is when the first GPU beyond the grant was taken.
            taken_s = sorted(each.since_s for each in used.values())[requested]
            taken_at = node.time_of(taken_s)
            released_at = queue.released_at.get((node.name, user), 0)
            # The queue may be too old to show a job that has just started, and the GPU sample too
            # old to show that a job has just ended.
            if queue.time <= taken_at or node.time_of(node.sampled_s) < released_at:
                return UNKNOWN
            # If a grant may have ended since the GPU was taken, then the breach is only as old as
            # its pending alert.
            has_same_grants = max(released_at, queue.first_time) <= taken_at
            held_s = node.watched_s - taken_s if has_same_grants else None
            runs = [run for run in cluster.runs_on(node) if run.user == user and run.gpus]
            headline = f"{user} is using more GPUs than requested on {node.name}: {counts}"
            evidence = (*(_describe(run, node) for run in runs), _granted(jobs, node))
            return Finding(Verdict.BREACHED, headline, evidence, held_s, self.after, kind="over")
        # A process whose owner cannot be seen may belong to this user's job.
        hidden = any(not o.run and not o.graphics for gpu in node.gpus for o in gpu.occupants)
        if len(used) < requested and not hidden:
            unused = plural(requested - len(used), "granted GPU")
            headline = f"{user} is leaving {unused} unused on {node.name}: {counts}"
            evidence = (
                _granted(jobs, node),
                f"It has been so for {format_duration(self.unused_after)}.",
            )
            return Finding(
                Verdict.BREACHED, headline, evidence, wait_s=self.unused_after, kind="under"
            )
        return _within_grant(len(used), requested)


def _counts(used: int, requested: int) -> str:
    return f"{used} used / {requested} requested"


@lru_cache
def _within_grant(used: int, requested: int) -> Finding:
    return Finding(Verdict.CLEAR, f"It is now {_counts(used, requested)}.")


def _describe(run: Run, node: Node) -> str:
    here = phrases.gpus(run.summary.on(node.name).uses.values())
    return f"{run.title}, {f'in job {run.job}' if run.job else 'outside any job'}, is on {here}."


def _granted(jobs: list[JobInfo], node: Node) -> str:
    grants = [f"{job.gpus[node.name]} to job {job.id}" for job in jobs]
    return f"Granted here: {phrases.listed(grants)}." if jobs else "They have no job on this node."
