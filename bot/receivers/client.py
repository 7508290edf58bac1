"""The base class of the types of receiver, and the error with which a delivery fails."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from bot.store.deliveries import Delivery, OutgoingAlert


class DeliveryError(Exception):
    """A receiver did not take a delivery. The text is a clause that holds no URL and no secret.

    `is_outage` means that any other delivery would have failed too.
    """

    def __init__(
        self,
        reason: str,
        fix: str,
        *,
        is_outage: bool = False,
        retry_after_s: float = 0.0,
        status: int | None = None,
    ) -> None:
        super().__init__(reason)
        self.fix, self.is_outage = fix, is_outage
        self.retry_after_s, self.status = retry_after_s, status


class Client(ABC):
    """Talks to one receiver. Its methods raise `DeliveryError`, and never retry."""

    batch_size: ClassVar[int] = 1  # the most deliveries that `send` takes
    resend_every_s: ClassVar[float | None] = None  # how often to `resend`, if ever
    final_statuses: ClassVar[tuple[int, ...]] = ()  # HTTP statuses after which a retry is useless

    @abstractmethod
    async def send(self, deliveries: Sequence[Delivery]) -> None:
        """Deliver these changes, which are in order."""

    async def resend(self, firing: Iterable[OutgoingAlert]) -> None:  # noqa: B027
        """Repeat the alerts that still fire, for a receiver that would forget them."""

    @abstractmethod
    async def check(self) -> str | None:
        """Check what can be checked without notifying anyone. Returns what was found, or None."""

    async def close(self) -> None:  # noqa: B027
        """Close any connection."""
