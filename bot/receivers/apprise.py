"""The `apprise` receiver: PagerDuty, Teams, Discord, email and Apprise's other services.

Apprise is an optional dependency and is slow to import, so import this module only when needed.
"""

import asyncio
import logging
import re
from collections.abc import Sequence
from functools import partial

from apprise import Apprise, AppriseAsset, NotifyFormat, NotifyType, OverflowMode
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.pagerduty import NotifyPagerDuty, PagerDutyAction

from bot.config import ReceiverSettings
from bot.receivers.client import Client, DeliveryError
from bot.receivers.outgoing import description
from bot.store.deliveries import Delivery, OutgoingAlert
from collectors.common.settings import ConfigError
from collectors.host.lanes import Lane

_TIMEOUT_S = 60
# Apprise waits only 4 s for an answer, so a slower service would get each message again and again.
_MIN_READ_TIMEOUT_S = 15.0
_TYPES = {"info": NotifyType.INFO, "warning": NotifyType.WARNING, "critical": NotifyType.FAILURE}
# The services in which no text can mention anyone. Any other is assumed to be a chat.
_WITHOUT_MENTIONS = ("E-Mail", "Pager Duty", "ntfy", "JSON", "XML", "Form")
# Where to break a chat's mentions and links: @all, <!channel>, <at>ana</at> and [text](url). An
# email address is left whole.
_MENTION_OR_LINK = re.compile(r"(?<![^\W_])@|<(?=\S)|\](?=\()")
_MARKDOWN = re.compile(r"[\\*_~`|\[\]<>#]")
_ZERO_WIDTH_SPACE = "\u200b"


class AppriseClient(Client):
    """Sends each delivery as a text message to one service. Raises `ConfigError` for a bad URL."""

    def __init__(self, settings: ReceiverSettings) -> None:
        # Apprise logs URLs and payloads, and so do the libraries that it uses.
        for name in ("apprise", "urllib3", "requests_oauthlib", "oauthlib"):
            logging.getLogger(name).propagate = False
            logging.getLogger(name).handlers = [logging.NullHandler()]
        # With these options Apprise uses no thread pool, whose threads would delay the bot's exit.
        asset = AppriseAsset(
            app_id="gpuward", app_desc="gpuward", async_mode=False, service_timeout=0
        )
        self._apprise, self._lane = Apprise(asset=asset), Lane()
        if not self._apprise.add(settings.url.get_secret_value()):
            raise ConfigError(
                f"Receiver {settings.name}: Apprise cannot use its url. "
                "Compare it with the form that Apprise documents for the service."
            )
        if len(self._apprise) > 1:
            raise ConfigError(
                f"Receiver {settings.name}: its url lists several services. "
                "Give each a receiver of its own."
            )
        self._service = self._apprise[0]
        read_timeout_s = max(self._service.socket_read_timeout, _MIN_READ_TIMEOUT_S)
        self._service.socket_read_timeout = read_timeout_s
        if self._service.overflow_mode == OverflowMode.UPSTREAM:
            # By default a long text goes out uncut, and the service refuses it.
            self._service.overflow_mode = OverflowMode.TRUNCATE

    async def send(self, deliveries: Sequence[Delivery]) -> None:
        (delivery,) = deliveries
        fix = "Check its url and the network. `apprise -vv -b test URL` shows the cause."
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                is_sent = await self._lane.run(partial(self._notify, delivery.alert))
        except TimeoutError:
            reason = f"it did not answer within {_TIMEOUT_S}s"
            raise DeliveryError(reason, fix, is_outage=True) from None
        if not is_sent:
            raise DeliveryError(f"Apprise could not notify {self._service.service_name}", fix)

    async def check(self) -> str:
        return f"Apprise takes its url as one for {self._service.service_name}"

    def _notify(self, alert: OutgoingAlert) -> bool:
        """Send one message. This blocks."""
        title, body, kind = alert.title, description(alert), _TYPES[alert.severity]
        if alert.recovered:
            title, kind = f"Resolved: {title}", NotifyType.SUCCESS
        elif alert.ended_at is not None:
            title = f"Ended in a failure: {title}"
        if isinstance(self._service, NotifyPagerDuty):
            # Without these, a recovery would open a second incident instead of closing the first.
            self._service.action, self._service.dedup = PagerDutyAction.MAP, f"gpuward-{alert.id}"
        result = self._apprise.notify(
            body=self._as_text(body or title),
            title=self._as_text(title, is_title=True),
            notify_type=kind,
            body_format=NotifyFormat.TEXT,
        )
        return bool(result)

    def _as_text(self, text: str, *, is_title: bool = False) -> str:
        """Defuse the mentions and the markup that Apprise lets through, even in plain text."""
        if isinstance(self._service, NotifyDiscord):
            # Apprise escapes markup only in the body, and only if the URL has format=markdown.
            if is_title or self._service.resolve_format(NotifyFormat.TEXT) == NotifyFormat.TEXT:
                text = _MARKDOWN.sub(r"\\\g<0>", text)
            return text.replace("@", f"@{_ZERO_WIDTH_SPACE}")
        if str(self._service.service_name) in _WITHOUT_MENTIONS:
            return text
        return _MENTION_OR_LINK.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text)
