from functools import partial

import pytest

from tests.faults.parts import slack_bot


@pytest.fixture
def make_bot(children, tmp_path, slack):
    return partial(slack_bot, children, tmp_path, slack)
