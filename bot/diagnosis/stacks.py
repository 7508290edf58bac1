"""Lists where a stalled run's ranks are in their code, for those who may read its log."""

from collections import defaultdict
from itertools import islice

from bot.diagnosis.survey import NodeRank, Survey
from bot.diagnosis.suspects import STATE_PHRASES
from bot.text import phrases
from collectors.common.units import plural

_MAX_GROUPS = 6
_MAX_WORKER_LINES = 4
_MAX_OLD_LINES = 8


def stack_lines(survey: Survey) -> list[str]:
    """One line for each group of ranks that are alike, the likeliest to be stuck first."""
    groups: dict[tuple[str | None, str | None], list[NodeRank]] = defaultdict(list)
    for rank in survey.ranks:
        if rank.sample.stack or rank.sample.state:
            groups[rank.sample.state, rank.sample.stack].append(rank)
    ordered = sorted(groups.values(), key=_order)
    lines = [_describe(group) for group in ordered[:_MAX_GROUPS]]
    if rest := sum(map(len, ordered[_MAX_GROUPS:])):
        lines.append(f"… and {plural(rest, 'more rank')} elsewhere.")
    # Ranks whose workers are alike are described once, by the first of them.
    workers: dict[str, NodeRank] = {}
    for rank in survey.ranks:
        for stack in rank.sample.workers:
            workers.setdefault(stack, rank)
    lines += [f"{rank} has {stack}" for stack, rank in islice(workers.items(), _MAX_WORKER_LINES)]
    # An older collector words its own lines.
    old = (f"{node}: {stack}" for node, report in survey.reports for stack in report.stacks)
    return [*lines, *islice(old, _MAX_OLD_LINES)]


def _order(group: list[NodeRank]) -> tuple[bool, bool, int]:
    sample = group[0].sample
    return sample.state is None, sample.waiting_for == "collective", len(group)


def _describe(group: list[NodeRank]) -> str:
    sample = group[0].sample
    nodes = phrases.listed(dict.fromkeys(rank.node for rank in group))
    line = f"{nodes}: {phrases.listed(rank.sample.name for rank in group)}"
    if sample.state in STATE_PHRASES:
        line += f" {STATE_PHRASES[sample.state][len(group) > 1]}{',' if sample.stack else ''}"
    return f"{line} at {sample.stack}" if sample.stack else line
