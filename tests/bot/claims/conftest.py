import pytest

from bot.commands.base import Caller
from bot.commands.json_views import list_gpus
from tests.support.stored import StoredTimeline

ANA = Caller("ana", frozenset({"ana"}), person="U1")


class Lab(StoredTimeline):
    """Nodes with four GPUs each, on which people type commands."""

    async def ask(self, text, caller=ANA):
        return await super().ask(text, caller)

    async def click(self, button, caller=ANA):
        return (await self.commands.press(button.action, button.value, caller)).card.title

    @property
    def statuses(self):
        return [gpu["status"] for gpu in list_gpus(self.engine)]

    @property
    def notices(self):
        """The stored notices about claims, oldest first."""
        keys = [key for key in self.store.messages.unsent() if key.startswith("claim-")]
        return [self.store.messages.get(key).notice for key in keys]

    @property
    def titles(self):
        return [notice.card.title for notice in self.notices]


@pytest.fixture
def lab(tmp_path):
    settings = {
        "slack": {"users": {"ana": "U1", "bo": "U2"}},
        "runs": {"ignore_users": ["gdm"]},
        "claims": {"unused_after": "10m"},
    }
    lab = Lab(settings).open(tmp_path)
    lab.play(0.5)
    yield lab
    lab.close()
