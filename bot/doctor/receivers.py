"""Checks the `[[receivers]]`. A result names a receiver, and never shows its URL."""

import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace

from bot.config import Config, ReceiverSettings
from bot.doctor.result import Result, note, ok, problem
from bot.receivers.choose import choose_client
from bot.receivers.client import Client, DeliveryError
from bot.receivers.outgoing import sample_alert
from bot.store.deliveries import Delivery

_CHECK = "receiver"


async def check_receiver(
    config: Config, settings: ReceiverSettings, *, send_test: bool
) -> AsyncIterator[Result]:
    """Check one receiver. With `send_test`, send it a test alert, whatever it is set to match."""
    name, client = settings.name, choose_client(settings)
    try:
        if send_test:
            await _send_test(client, settings, config.collector.node)
            yield ok(_CHECK, f"{name} has taken a test alert.")
        elif (found := await client.check()) and settings.type == "alertmanager":
            yield ok(_CHECK, f"{name}: {found}.")
        else:
            known = f"{found}, but only" if found else "Only"
            text = f"{name}: {known} a test alert shows whether it works."
            yield note(_CHECK, text, "Run `gpuward doctor --send-test`.")
    except DeliveryError as error:
        yield problem(_CHECK, f"{name} does not work, because {error}.", error.fix)
    finally:
        await client.close()
    if settings.type == "webhook" and not settings.secret:
        fix = "Set its secret to the output of: echo whsec_$(openssl rand -base64 32)"
        yield note(_CHECK, f"{name} has no secret, so its requests are not signed.", fix)
    if config.alerts.shadow:
        yield note(_CHECK, f"{name} gets no alerts in shadow mode.", "Turn off alerts.shadow.")


async def _send_test(client: Client, settings: ReceiverSettings, node: str) -> None:
    """Fire an alert and resolve it, so that it leaves no incident open."""
    now = time.time()
    alert = sample_alert(node, now)
    await client.send([Delivery(uuid.uuid4().hex, "fired", now, alert)])
    # Alertmanager would notify nobody of an alert that ended at once, and lets it lapse by itself.
    if settings.type != "alertmanager":
        ended = replace(alert, ended_at=now, ending="The test is over.", recovered=True)
        await client.send([Delivery(uuid.uuid4().hex, "resolved", now, ended)])
