"""The `webhook` receiver: one JSON request for each change, as Standard Webhooks specifies."""

import base64
import hmac
import json
import time
from collections.abc import Sequence

from bot.config import ReceiverSettings
from bot.receivers.client import Client
from bot.receivers.outgoing import timestamp
from bot.receivers.requests import Requests
from bot.store.deliveries import Delivery


class WebhookClient(Client):
    """Posts each delivery, with one signature for each of the receiver's secrets."""

    def __init__(self, settings: ReceiverSettings) -> None:
        self._url, self._keys = settings.http_url, settings.signing_keys
        self._requests = Requests()

    async def send(self, deliveries: Sequence[Delivery]) -> None:
        (delivery,) = deliveries
        body = json.dumps(_payload(delivery), ensure_ascii=False).encode()
        # The receiver compares this time with its own clock, so the bot's steady clock will not do.
        message_id, sent_at = f"msg_{delivery.id}", str(int(time.time()))
        headers = {"webhook-id": message_id, "webhook-timestamp": sent_at}
        if self._keys:
            signed = f"{message_id}.{sent_at}.".encode() + body
            digests = (base64.b64encode(hmac.digest(key, signed, "sha256")) for key in self._keys)
            headers["webhook-signature"] = " ".join(f"v1,{each.decode()}" for each in digests)
        await self._requests.make("POST", self._url, body, headers)

    async def check(self) -> None:
        """Check nothing, because any request to a webhook may set something off."""

    async def close(self) -> None:
        await self._requests.close()


def _payload(delivery: Delivery) -> dict[str, object]:
    """The request's body. Its keys are public, and docs/receivers.md lists them."""
    alert = delivery.alert
    data = {
        "id": alert.id,
        "status": "firing" if alert.ended_at is None else delivery.event,
        "rule": alert.rule,
        "kind": alert.kind or None,
        "severity": alert.severity,
        "node": alert.nodes[0],
        "nodes": alert.nodes,
        "run": alert.run,
        "user": alert.user,
        "title": alert.title,
        "lines": alert.lines,
        "facts": dict(alert.facts),
        "fired_at": timestamp(alert.fired_at),
        "acknowledged_by": alert.acknowledged_by,
        "ended_at": None if alert.ended_at is None else timestamp(alert.ended_at),
        "ending": alert.ending or None,
    }
    kind = f"alert.{delivery.event}"
    return {"type": kind, "timestamp": timestamp(delivery.queued_at), "data": data}
