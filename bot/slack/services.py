"""What commands need of Slack."""

from bot.charts.drawing import ChartError
from bot.commands.base import CommandError
from bot.slack.api import SlackError
from bot.slack.directory import Directory
from bot.slack.pictures import Pictures
from bot.state.run import Run


class SlackServices:
    """`ChatServices`."""

    def __init__(self, directory: Directory, pictures: Pictures) -> None:
        self._directory, self._pictures = directory, pictures

    async def accounts_of(self, person: str) -> frozenset[str]:
        return (await self._directory.caller(person, person)).accounts

    async def send_chart(self, person: str, run: Run) -> None:
        try:
            await self._pictures.send_to(person, run)
        except (ChartError, SlackError) as error:
            raise CommandError(f"The chart could not be sent. {error}") from None
