"""What a cancel stores before it sends its requests."""

import pytest

from bot.cancel.record import Cancel, Dispatch
from collectors.requests import Answer, SavedCheckpoint, StopStatus
from tests.support.timeline import Timeline


@pytest.mark.parametrize("nodes", [2, 20])
def test_a_cancel_is_stored_before_it_freezes_the_run(nodes):
    line = Timeline()
    for number in range(nodes):
        line.engine.cluster.node(f"gpu{number}", line.now).source = "collector"
        line.start(node=f"gpu{number}", group="one")
    (run,), cancels = line.engine.cluster.runs.values(), line.engine.cancels
    cancel, changes = cancels.begin(run, "next_checkpoint", "ana", line.now, by_owner=True)
    saved = SavedCheckpoint(path="/out/checkpoint-9", step=9)
    status = StopStatus(ranks_alive=1, processes_alive=1, saved=saved)
    for _ in range(2):  # the nodes prepare, and then find the checkpoint
        asked, changes = [each.request for each in changes if isinstance(each, Dispatch)], []
        for request in asked:
            changes += cancels.note_answer(Answer(id=request.id, status=status), line.now)
    requests = [each.request for each in changes if isinstance(each, Dispatch)]
    assert [request.freeze_if is not None for request in requests] == [True] * nodes
    assert [each for each in changes if isinstance(each, Cancel)] == [cancel]
