"""The Slack features that chat commands use."""

from bot.charts.drawing import ChartError
from bot.charts.time_chart import TimeChart
from bot.commands.base import CommandError
from bot.slack.api import SlackError
from bot.slack.directory import Directory
from bot.slack.pictures import ChartUploader
from bot.state.run import Run


class SlackServices:
    """Implements `ChatServices` for Slack: looks up members' accounts and sends them charts."""

    def __init__(self, directory: Directory, pictures: ChartUploader) -> None:
        self._directory, self._uploader = directory, pictures

    async def accounts_of(self, person: str) -> frozenset[str]:
        """Return the Unix accounts that belong to a Slack member."""
        return (await self._directory.caller(person, person)).accounts

    async def send_chart(self, person: str, run: Run) -> None:
        """Send the run's chart in a direct message. Raises `CommandError`."""
        try:
            await self._uploader.send_to(person, run)
        except (ChartError, SlackError) as error:
            raise CommandError(f"The chart could not be sent. {error}") from None

    def send_report_chart(self, person: str, chart: TimeChart) -> None:
        """Send a report's chart in a direct message, once it has been drawn."""
        self._uploader.send_report_to(person, chart)
