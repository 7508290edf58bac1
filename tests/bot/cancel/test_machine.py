"""A cancel of a run on two nodes, whose answers the test supplies."""

import pytest

from bot.cancel.record import Dispatch
from bot.commands import cancel_prompts
from bot.terminal.text import as_text
from collectors.requests import Answer, Doubt, SavedCheckpoint, StopStatus

SAVE = SavedCheckpoint(path="/out/last.pt", step=200)
TRAINING = StopStatus(ranks_alive=1, processes_alive=1, written="a")
SAVED = TRAINING.model_copy(update={"saved": SAVE, "last_good": SAVE})


class TwoNodes:
    def __init__(self, line):
        self._line = line
        for node in ("gpu1", "gpu2"):
            line.engine.cluster.node(node, line.now).source = "collector"
            part = line.start(node=node, group="world")
        line.play(1)
        run = line.engine.cluster.run_of(part.id)
        cancels = line.engine.cancels
        self.cancel, self._changes = cancels.begin(
            run, "next_checkpoint", "ana", line.now, by_owner=True
        )
        self.answer(None, None)

    @property
    def requests(self):
        return {each.node: each.request for each in self._changes if isinstance(each, Dispatch)}

    def answer(self, *statuses):
        """Answer the open requests, and return the next one to the first node."""
        line, requests, self._changes = self._line, self.requests, []
        for request, status in zip(requests.values(), statuses, strict=False):
            answer = Answer(id=request.id, status=status)
            self._changes += line.engine.cancels.note_answer(answer, line.now)
        line.now += 1
        self._changes += line.engine.tick(line.now)
        line.keep(self._changes)
        return self.requests.get("gpu1")

    def freeze(self):
        self.answer(SAVED, TRAINING)
        request = self.answer(SAVED, TRAINING)
        assert (request.type, request.freeze_if.written) == ("verify", "a")


@pytest.fixture
def nodes(line):
    return TwoNodes(line)


def test_no_node_kills_until_every_node_has_frozen(nodes):
    nodes.freeze()
    request = nodes.answer(SAVED, TRAINING)
    assert (request.type, request.only_if.written) == ("end", "a")


def test_a_node_that_holds_back_makes_all_continue(nodes):
    nodes.freeze()
    nodes.answer(SAVED, TRAINING.model_copy(update={"held_back": True}))
    assert [(each.type, each.freeze_if) for each in nodes.requests.values()] == [
        ("verify", None)
    ] * 2


def test_calling_it_off_continues_the_frozen_nodes(nodes, line):
    nodes.freeze()
    changes = line.engine.cancels.overrule(nodes.cancel, "ana", line.now, stop=False)
    requests = [each.request for each in changes if isinstance(each, Dispatch)]
    assert [(each.type, each.freeze_if) for each in requests] == [("verify", None)] * 2


def test_one_nodes_veto_outweighs_anothers_save_and_is_reported(nodes, line):
    doubt = Doubt(path=SAVE.path, reason="it is open", vetoes=True, lasting=True)
    for _ in range(4):
        request = nodes.answer(SAVED, TRAINING.model_copy(update={"doubts": [doubt]}))
        assert (request.type, request.freeze_if) == ("verify", None)
    assert "/out/last.pt appeared, but does not count: it is open." in line.text
    assert [each.card.mention for each in line.messages if each.thread] == [("ana",)]


def test_the_prompt_for_a_hung_run_does_not_promise_a_save(line):
    line.engine.cluster.node("gpu1", line.now).source = "collector"
    run = line.start(on_sigterm="saves")
    line.season(run)
    run.hang()
    line.play(10)
    text = as_text(cancel_prompts.for_run(line.engine, line.engine.cluster.runs[run.id]))
    assert "probably cannot save" in text
    assert "saves a checkpoint" not in text and "next checkpoint is expected" not in text


def test_a_run_that_is_always_saving_is_spared_and_its_owner_told_why(nodes, line):
    always_saving = SAVED.model_copy(update={"growing": True})
    nodes.cancel.overdue_at = line.now + 2
    for _ in range(4):
        request = nodes.answer(always_saving, always_saving)
        assert (request.type, request.freeze_if) == ("verify", None)
    assert "It has saved /out/last.pt, but its next save" in line.text
