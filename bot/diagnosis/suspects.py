"""Compares a run's ranks, and names one only if the evidence singles it out.

Anyone may read the result. It holds no code, and only the suspect appears in it as `rank N`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from bot.alerts.alert import Diagnosis
from bot.diagnosis.survey import NodeRank, Survey
from bot.text import phrases
from bot.text.cards import shorten
from collectors.requests import Diagnostics

# The phrase for each `RankSample.state`, for one rank and for several.
STATE_PHRASES = {
    "dead": ("has exited", "have exited"),
    "stopped": ("is stopped, as by SIGSTOP or a debugger", "are stopped"),
    "io": ("is in uninterruptible I/O", "are in uninterruptible I/O"),
}
_MIN_DUMPS = 2  # one dump cannot tell a rank that waits from one that is passing through
_MAX_REASONS = 3
_MAX_NOTE_CHARACTERS = 400


def diagnose(survey: Survey) -> Diagnosis:
    """Say which rank holds up the run, or else why none can be named."""
    diagnosis = _by_state(survey) or _by_stacks(survey)
    dumps = flight_recorder_notes(survey.reports)
    notes = (*diagnosis.notes, *_loader_notes(survey), *dumps)
    return replace(diagnosis, notes=tuple(shorten(note, _MAX_NOTE_CHARACTERS) for note in notes))


def flight_recorder_notes(reports: Iterable[tuple[str, Diagnostics]]) -> list[str]:
    """The sentence that points to the Flight Recorder's dumps, if any node has some."""
    patterns = {node: report.flight_recorder for node, report in reports if report.flight_recorder}
    if not patterns:
        return []
    where = f"{next(iter(patterns.values()))} on {phrases.listed(patterns)}"
    return [f"PyTorch's Flight Recorder has written {where}. torchfrtrace compares those dumps."]


def _by_state(survey: Survey) -> Diagnosis | None:
    """A rank that cannot run holds up all the others, whatever the stacks or other nodes show."""
    # Healthy ranks can be in I/O too, so that state counts only if no rank is dead or stopped.
    for states in (("dead", "stopped"), ("io",)):
        found = [rank for rank in survey.ranks if rank.sample.state in states]
        if len(found) == 1:
            return _suspect(found[0], STATE_PHRASES[found[0].sample.state or ""][0])
        if found:
            by_state = {s: [rank for rank in found if rank.sample.state == s] for s in states}
            notes = (
                f"{len(ranks)} of its {survey.world_size} ranks "
                f"{STATE_PHRASES[state][len(ranks) > 1]}, on {_nodes(ranks)}."
                for state, ranks in by_state.items()
                if ranks
            )
            return Diagnosis(notes=tuple(notes))
    return None


def _by_stacks(survey: Survey) -> Diagnosis:
    ranks = survey.ranks
    if gaps := _gaps(survey):
        return Diagnosis(notes=gaps, complete=False)
    if len(ranks) < 2:
        return Diagnosis()
    if odd := _differs_from_all_others(ranks):
        return _suspect(odd, f"differs from the other {len(ranks) - 1}")
    outside = [rank for rank in ranks if rank.sample.waiting_for != "collective"]
    if len(outside) == 1 and not _is_ever_with_others(outside[0], ranks):
        waiting = "other rank waits" if len(ranks) == 2 else f"other {len(ranks) - 1} wait"
        return _suspect(outside[0], f"is outside the collectives in which the {waiting}")
    places = {_resting_place(rank) for rank in ranks}
    if None in places:
        found = "some are still moving through their code"
    elif len(places) == 1:
        found = "all are at the same place in their code"
    else:
        found = f"they are at {len(places)} places in their code"
    return Diagnosis(notes=(f"None of its {len(ranks)} ranks stands out: {found}.",))


def _gaps(survey: Survey) -> tuple[str, ...]:
    """Why the ranks cannot be compared. A rank that was not read could be the stuck one."""
    nodes_by_reason: dict[str, dict[str, None]] = {}
    for node, reason in survey.missing.items():
        nodes_by_reason.setdefault(f"{reason}.", {})[node] = None
    for node, sample in survey.ranks:
        if len(sample.places) < _MIN_DUMPS:
            nodes_by_reason.setdefault(sample.unread or "py-spy was too slow.", {})[node] = None
    gaps = [
        f"Stacks could not be read on {phrases.listed(nodes)}: {reason}"
        for reason, nodes in nodes_by_reason.items()
    ]
    if not survey.missing and len(survey.ranks) < survey.world_size:
        seen = f"gpuward sees only {len(survey.ranks)} of its {survey.world_size} ranks"
        gaps.append(f"{seen}, so it names none. Each of its nodes needs a collector.")
    return tuple(gaps[:_MAX_REASONS])


def _differs_from_all_others(ranks: Sequence[NodeRank]) -> NodeRank | None:
    """The one rank that was never at the place where all the others stayed."""
    ((place, count),) = Counter(map(_resting_place, ranks)).most_common(1)
    if place is None or count < 2 or count != len(ranks) - 1:
        return None
    odd = next(rank for rank in ranks if _resting_place(rank) != place)
    peer = next(rank for rank in ranks if rank is not odd)
    # A lone rank in a collective may be the only healthy one, waiting for all the others.
    waits_alone = odd.sample.waiting_for == "collective" != peer.sample.waiting_for
    return None if waits_alone or place in odd.sample.places else odd


def _is_ever_with_others(rank: NodeRank, ranks: Sequence[NodeRank]) -> bool:
    places = set(rank.sample.places)
    return any(not places.isdisjoint(each.sample.places) for each in ranks if each is not rank)


def _resting_place(rank: NodeRank) -> str | None:
    """Where the rank was in every dump, or None if it moved."""
    return rank.sample.places[0] if len(set(rank.sample.places)) == 1 else None


def _suspect(rank: NodeRank, clause: str) -> Diagnosis:
    return Diagnosis(f"Suspect: {rank} {clause}.", rank.sample.rank)


def _loader_notes(survey: Survey) -> list[str]:
    waiting = [rank for rank in survey.ranks if rank.sample.waiting_for == "loader"]
    if not waiting:
        return []
    who = "It is"
    if survey.world_size > 1:
        count = "one rank is" if len(waiting) == 1 else f"{len(waiting)} ranks are"
        who = f"On {_nodes(waiting)}, {count}"
    return [f"{who} waiting for a data loader. The Log button shows its workers' stacks."]


def _nodes(ranks: Iterable[NodeRank]) -> str:
    return phrases.listed(dict.fromkeys(rank.node for rank in ranks))
