"""The `alertmanager` receiver: keeps Prometheus's Alertmanager in step with the open alerts."""

import json
import re
import time
from collections.abc import Iterable, Sequence
from typing import ClassVar

from bot.config import ReceiverSettings
from bot.receivers.client import Client
from bot.receivers.outgoing import description, timestamp
from bot.receivers.requests import Requests
from bot.store.deliveries import Delivery, OutgoingAlert
from collectors.common.units import MINUTE

Labels = tuple[tuple[str, str], ...]

# Alertmanager resolves an alert by itself this long after the bot last sent it.
_LIFETIME_S = 5 * MINUTE
# An ending is repeated for this long, because Alertmanager forgets its alerts when it restarts.
_REPEAT_ENDED_S = 5 * MINUTE
# An alert that ends before Alertmanager's `group_wait` is over notifies nobody. So one that did not
# recover, such as a crash, stays open there for at least this long.
_HOLD_S = 2 * MINUTE
# What people paste after the base address: a path of the API, or the last slash.
_API_PATH = re.compile(r"(/api(/v[12](/alerts|/status)?)?)?/*$")


class AlertmanagerClient(Client):
    """Posts alerts to one Alertmanager, and repeats them so that they do not lapse.

    Its times come from the system's clock, because Alertmanager compares them with its own.
    """

    batch_size: ClassVar[int] = 200
    resend_every_s: ClassVar[float | None] = MINUTE
    # Alertmanager has kept the valid alerts of such a request, and will never take the others.
    final_statuses: ClassVar[tuple[int, ...]] = (400, 422)

    def __init__(self, settings: ReceiverSettings) -> None:
        url = settings.http_url
        api = _API_PATH.sub("", url.raw_path, count=1) + "/api/v2"
        self._alerts_url = url.with_path(f"{api}/alerts", encoded=True, keep_query=True)
        self._status_url = url.with_path(f"{api}/status", encoded=True, keep_query=True)
        self._requests = Requests()
        self._fired_at: dict[Labels, float] = {}  # when recent alerts were first sent
        self._ended: dict[Labels, tuple[float, OutgoingAlert]] = {}  # with the time of the ending

    async def send(self, deliveries: Sequence[Delivery]) -> None:
        now = time.time()
        latest: dict[Labels, OutgoingAlert] = {}
        for delivery in deliveries:
            labels = _labels(delivery.alert)
            latest[labels] = delivery.alert
            if delivery.event == "fired":
                self._fired_at[labels] = now
            # An alert that fires again has the same labels, so its old ending must not be repeated.
            self._ended.pop(labels, None)
            if delivery.alert.ended_at is not None:
                self._ended[labels] = now, delivery.alert
        await self._post(list(latest.values()))

    async def resend(self, firing: Iterable[OutgoingAlert]) -> None:
        now = time.time()
        self._fired_at = {key: at for key, at in self._fired_at.items() if now - at < _HOLD_S}
        self._ended = {k: v for k, v in self._ended.items() if now - v[0] < _REPEAT_ENDED_S}
        latest = {labels: alert for labels, (_, alert) in self._ended.items()}
        alerts = list((latest | {_labels(alert): alert for alert in firing}).values())
        # With no alerts an empty list is posted, so that an outage is known before it matters.
        for start in range(0, len(alerts) or 1, self.batch_size):
            await self._post(alerts[start : start + self.batch_size])

    async def check(self) -> str:
        await self._requests.make("GET", self._status_url)
        return "Alertmanager answers"

    async def close(self) -> None:
        await self._requests.close()

    async def _post(self, alerts: Sequence[OutgoingAlert]) -> None:
        body = json.dumps([self._payload(alert, time.time()) for alert in alerts]).encode()
        await self._requests.make("POST", self._alerts_url, body)

    def _payload(self, alert: OutgoingAlert, now: float) -> dict[str, object]:
        labels = _labels(alert)
        ends_at = now + _LIFETIME_S if alert.ended_at is None else min(alert.ended_at, now)
        if not alert.recovered and labels in self._fired_at:
            ends_at = max(ends_at, self._fired_at[labels] + _HOLD_S)
        annotations = {
            "summary": alert.title,
            "description": description(alert),
            "nodes": ",".join(alert.nodes),
            "acknowledged_by": alert.acknowledged_by,
        }
        return {
            "labels": dict(labels),
            "annotations": {name: text for name, text in annotations.items() if text},
            "startsAt": timestamp(min(alert.fired_at, now, ends_at)),
            "endsAt": timestamp(ends_at),
        }


def _labels(alert: OutgoingAlert) -> Labels:
    """The alert's identity in Alertmanager. No two open alerts have the same labels."""
    labels = {
        "alertname": "Gpuward" + alert.rule.title().replace("_", ""),
        "rule": alert.rule,
        "severity": alert.severity,
        "node": alert.nodes[0],
        "run": alert.run,
        "user": alert.user,
        "kind": alert.kind,
    }
    return tuple((name, value) for name, value in labels.items() if value)
