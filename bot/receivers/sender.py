"""Empties one receiver's queue, and retries until the receiver has taken each delivery."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from bot.clock import Clock
from bot.receivers.client import Client, DeliveryError
from bot.store.deliveries import Deliveries, Delivery
from collectors.common.backoff import next_delay_s

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 1.0
_MAX_RETRY_S = 20.0  # short, because a page must not be late once its receiver is back
_LOOK_EVERY_S = 0.1  # how often a delivery that is held is looked at


@dataclass(frozen=True)
class ReceiverState:
    """How deliveries to one receiver are going."""

    name: str
    undelivered: int
    waited_s: float  # how long its oldest delivery has waited, but not from before start-up
    failure: str | None  # why the latest attempt failed, if it did
    failing_s: float  # how long every attempt has failed


class Sender:
    """Delivers one receiver's queue, oldest first. Whoever adds to the queue calls `wake`.

    `is_held` says, by `OutgoingAlert.id`, whether an alert must wait a moment for its diagnosis.
    """

    def __init__(
        self,
        name: str,
        client: Client,
        deliveries: Deliveries,
        clock: Clock,
        is_held: Callable[[str], bool],
    ) -> None:
        self._name, self._client, self._deliveries = name, client, deliveries
        self._clock, self._is_held = clock, is_held
        self._started_at = clock()
        self._wake = asyncio.Event()
        self._failure: str | None = None
        self._failing_since: float | None = None
        self._logged_failures: set[str] = set()
        # The ids of the alerts that were refused, in the order of their next attempts. They wait
        # behind all others, because a receiver may refuse one alert forever and take the rest.
        self._refused: list[str] = []
        self._resend_at = 0.0  # on the monotonic clock

    def wake(self) -> None:
        self._wake.set()

    @property
    def state(self) -> ReceiverState:
        now, count, since = self._clock(), 0, None
        with suppress(Exception):  # the bus reports a failing store
            count, since = self._deliveries.backlog(self._name)
        waited_s = 0.0 if since is None else now - max(since, self._started_at)
        failing_s = 0.0 if self._failing_since is None else now - self._failing_since
        return ReceiverState(self._name, count, waited_s, self._failure, failing_s)

    async def run(self) -> None:
        """Deliver whatever is due, until cancelled."""
        backoff_s = 0.0
        while True:
            self._wake.clear()
            try:
                has_worked = await self._attempt()
            except Exception as error:
                failure = self._note_failure(error)
                backoff_s = next_delay_s(backoff_s, first_s=_FIRST_RETRY_S, max_s=_MAX_RETRY_S)
                await asyncio.sleep(max(failure.retry_after_s, backoff_s * random.uniform(0.8, 1)))
                continue
            if has_worked:
                backoff_s = 0.0
            else:
                await self._wait_for_work()

    async def _attempt(self) -> bool:
        """Send one batch, and resend if that is due. Returns whether there was anything to do."""
        batch = self._next_batch()
        if batch and self._is_held(batch[0].alert.id):
            await asyncio.sleep(_LOOK_EVERY_S)
            return True
        if batch:
            await self._send(batch)
        every_s = self._client.resend_every_s
        if every_s and time.monotonic() >= self._resend_at:
            await self._client.resend(self._deliveries.open_alerts(self._name).values())
            self._resend_at = time.monotonic() + every_s
        elif not batch:
            return False
        self._failure = self._failing_since = None
        if self._logged_failures and not self._refused:
            self._logged_failures.clear()
            log.info("Receiver %s is taking alerts again.", self._name)
        return True

    def _next_batch(self) -> list[Delivery]:
        most = self._client.batch_size
        while not (batch := self._deliveries.oldest(self._name, most, skipping=self._refused)):
            if not self._refused:
                break
            del self._refused[0]
        return batch

    async def _send(self, batch: list[Delivery]) -> None:
        try:
            await self._client.send(batch)
        except DeliveryError as error:
            if error.status in self._client.final_statuses:
                self._deliveries.remove(batch)
            elif not error.is_outage:
                self._refused.append(batch[0].alert.id)
            raise
        self._deliveries.remove(batch)

    async def _wait_for_work(self) -> None:
        timeout_s = self._resend_at - time.monotonic() if self._client.resend_every_s else None
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._wake.wait()

    def _note_failure(self, error: Exception) -> DeliveryError:
        if not isinstance(error, DeliveryError):
            # Only the type is shown, because the text could hold the URL.
            error = DeliveryError(f"of an unexpected {type(error).__name__}", "")
        self._failure = str(error)
        if self._failing_since is None:
            self._failing_since = self._clock()
        self._resend_at = 0.0  # a receiver that has been down may have forgotten its alerts
        if self._failure not in self._logged_failures:
            self._logged_failures.add(self._failure)
            log.warning(
                "Sending to receiver %s failed, because %s. %s", self._name, error, error.fix
            )
        return error
