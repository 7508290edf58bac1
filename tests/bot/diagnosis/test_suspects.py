"""Which rank is named, given what the collectors report."""

import re

import pytest

from bot.diagnosis.stacks import stack_lines
from bot.diagnosis.survey import survey_ranks
from bot.diagnosis.suspects import diagnose
from bot.state.run import Part, Rank, Run
from collectors.requests import Answer, Diagnostics, RankSample

# One letter for each rank. Capitals wait in a collective.
RANKS = {
    "A": {"places": ["A"] * 4, "waiting_for": "collective"},
    "B": {"places": ["B"] * 4, "waiting_for": "collective"},
    "s": {"places": ["s"] * 4},
    "t": {"places": ["t"] * 4},
    "w": {"places": ["w"] * 4, "waiting_for": "loader"},
    "m": {"places": ["m1", "m2", "m1", "m3"]},  # moving
    "p": {"places": ["m1", "s", "m2", "m3"]},  # moving, and passing through s
    "1": {"places": ["s"]},
    "?": {"unread": "py-spy found no Python stack."},
    "#": {"state": "stopped"},
    "+": {"state": "dead"},
    "%": {"state": "io"},
}
OTHER_ANSWERS = {
    "down": Answer(id="-", failure="no collector is connected"),
    "old": Answer(id="-", glimpse=Diagnostics(stacks=["rank 9 at step (train.py:7)"])),
}


async def survey(nodes, world_size=None, ended=()):
    """`nodes` has a word for each node: the letters of its ranks, or one of `OTHER_ANSWERS`."""
    answers, first = {}, 0
    for index, word in enumerate(nodes.split()):
        letters = "" if word in OTHER_ANSWERS else word
        ranks = [
            RankSample(pid=1, rank=number, stack=f"at_{letter} (train.py:1)", **RANKS[letter])
            for number, letter in enumerate(letters, start=first)
        ]
        first += len(ranks)
        report = Diagnostics(ranks=ranks, world_size=world_size)
        answers[f"gpu{index}"] = OTHER_ANSWERS.get(word, Answer(id="-", glimpse=report))

    async def ask(node, request):
        return answers[node]

    parts = [Part(node, node, ranks=[Rank(1, 0)]) for node in answers]
    return await survey_ranks(Run("r", 0, parts=[*parts, *ended]), ask, lambda: 0, for_log=True)


def named(diagnosis):
    return re.findall(r"(?i)\branks? \d+", " ".join(diagnosis.lines))


@pytest.mark.parametrize(
    ("nodes", "suspect"),
    [
        ("AAsA", "rank 2 on gpu0 differs from the other 3"),
        ("AA Am", "rank 3 on gpu1 differs from the other 3"),
        ("ABAA", "rank 1 on gpu0 differs"),  # it has called another collective
        ("tsss", "rank 0 on gpu0 differs"),  # under NCCL, peers wait in a line such as `.item()`
        ("As", "rank 1 on gpu0 is outside the collectives in which the other rank waits"),
        ("ABsB", "rank 2 on gpu0 is outside the collectives in which the other 3 wait"),
        ("sAA#", "rank 3 on gpu0 is stopped"),
        ("??#? down", "rank 2 on gpu0 is stopped"),
        ("A%A+", "rank 3 on gpu0 has exited"),
        ("?%??", "rank 1 on gpu0 is in uninterruptible I/O"),
    ],
)
async def test_a_rank_that_stands_out_is_named_alone(nodes, suspect):
    diagnosis = diagnose(await survey(nodes))
    assert suspect in diagnosis.suspect
    assert named(diagnosis) == [suspect.partition(" on ")[0]]


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("AB", "at 2 places"),
        ("st", "at 2 places"),
        ("AAAA", "all are at the same place"),
        ("AAss", "at 2 places"),
        ("AAst", "at 3 places"),
        ("sssA", "at 2 places"),  # the one in a collective is waiting for the other three
        ("wwwA", "3 ranks are waiting for a data loader"),
        ("w", "It is waiting for a data loader"),
        ("mmms", "still moving"),
        ("sssp", "still moving"),
        ("AAs?", "on gpu0: py-spy found no Python stack."),
        ("AAA1", "too slow"),
        ("AAsA down", "on gpu1: no collector is connected."),
        ("AAsA old", "on gpu1: its collector is too old"),
        ("A# s#", "2 of its 4 ranks are stopped, on gpu0, gpu1."),
        ("%%%%", "4 of its 4 ranks are in uninterruptible I/O"),
    ],
)
async def test_otherwise_no_rank_is_named_and_the_reason_is_given(nodes, reason):
    diagnosis = diagnose(await survey(nodes))
    assert (diagnosis.suspect, named(diagnosis)) == (None, [])
    assert reason in " ".join(diagnosis.notes)


async def test_a_node_that_the_bot_has_never_heard_of_could_hold_the_stuck_rank():
    diagnosis = diagnose(await survey("AAsA", world_size=8))
    assert diagnosis.suspect is None
    assert "only 4 of its 8 ranks" in diagnosis.notes[0]


async def test_a_rank_whose_part_has_ended_is_dead_unless_it_was_replaced():
    ended = [Part("gpu9", str(n), ranks=[Rank(1, n)], outcome="unknown") for n in (0, 3)]
    diagnosis = diagnose(await survey("AAA", ended=ended))
    assert diagnosis.suspect == "Suspect: rank 3 on gpu9 has exited."


async def test_thousands_of_ranks_give_a_short_message():
    found = await survey(" ".join(["A" * 8] * 1023 + ["AAsAAAAA"]))
    assert diagnose(found).lines == ("Suspect: rank 8186 on gpu1023 differs from the other 8191.",)
    first, second = stack_lines(found)
    assert first == "gpu1023: rank 8186 at at_s (train.py:1)"
    assert "and 8187 more" in second and len(second) < 200
    assert len(" ".join(diagnose(await survey("???????? down " * 500)).lines)) < 300


async def test_an_older_collectors_stacks_are_still_shown():
    assert stack_lines(await survey("old")) == ["gpu0: rank 9 at step (train.py:7)"]
