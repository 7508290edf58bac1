"""A collector's record of a cancel, while its disk refuses writes."""

import time

import pytest

from collectors.cancel.plans import Plan, PlanStore
from collectors.host.owners import Owner
from collectors.requests import RefusedError

PREPARED = Plan(owner=Owner(1, 1, ()), at=time.time())
SIGNALLED = PREPARED.model_copy(update={"signalled": True})


def refuse_writes(folder):
    """Until what it returns is removed. Unlike a mode, this holds for root too."""
    (draft := folder / "key.new").symlink_to("absent/file")
    return draft


def test_a_restart_cannot_repeat_a_signal_that_was_not_written(tmp_path):
    plans = PlanStore(tmp_path)
    plans.put("key", PREPARED)
    refuse_writes(tmp_path)
    plans.put("key", SIGNALLED, revoking=True)
    assert plans.get("key").signalled
    with pytest.raises(RefusedError, match="no record"):
        PlanStore(tmp_path).get("key")


def test_a_signal_is_refused_if_the_earlier_plan_cannot_be_removed(tmp_path):
    (tmp_path / "key.json").mkdir()  # which can be neither replaced nor unlinked, even by root
    with pytest.raises(IsADirectoryError):
        PlanStore(tmp_path).put("key", SIGNALLED, revoking=True)


def test_a_plan_is_written_once_there_is_room(tmp_path, caplog):
    plans, draft = PlanStore(tmp_path), refuse_writes(tmp_path)
    plans.put("key", PREPARED)
    plans.put("key", SIGNALLED, revoking=True)
    draft.unlink()
    assert plans.get("key") == PlanStore(tmp_path).get("key") == SIGNALLED
    (said,) = caplog.messages
    assert "Cannot record a cancel" in said


def test_old_plans_are_forgotten_wherever_they_are(tmp_path):
    plans = PlanStore(tmp_path)
    plans.put("written", PREPARED)
    refuse_writes(tmp_path)
    plans.put("key", PREPARED)
    plans.forget_before(PREPARED.at - 60)
    assert ("written" in plans, "key" in plans) == (True, True)
    plans.forget_before(time.time() + 60)
    assert ("written" in plans, "key" in plans) == (False, False)
