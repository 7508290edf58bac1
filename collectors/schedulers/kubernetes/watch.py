"""Keeps a copy of all objects of one kind, by listing them once and then watching them."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Generic, TypeVar

from collectors.common.backoff import next_delay_s
from collectors.host.failures import cause_of
from collectors.schedulers.base import SchedulerError
from collectors.schedulers.kubernetes.api import Api, ApiError, Json

T = TypeVar("T")

_WATCH_S = 120  # a watch is renewed this often, with no new list
_MIN_GAP_S = 0.5
_MAX_RETRY_S = 15.0
_MAX_REFUSED_RETRY_S = 120.0


class Watch(Generic[T]):
    """The objects at one API path, by UID. While the API fails, the last known ones are kept.

    `on_change` is given an object's old and new value, of which one may be None.
    """

    def __init__(
        self,
        api: Api,
        path: str,
        parse: Callable[[Json], T],
        on_change: Callable[[T | None, T | None], None],
        selectors: Mapping[str, str] | None = None,
    ) -> None:
        self.items: dict[str, T] = {}
        self.has_listed = False
        self.error: SchedulerError | None = None  # why `items` may be out of date
        self.tried = asyncio.Event()  # set once the first list has succeeded or failed
        self._api, self._path, self._selectors = api, path, selectors or {}
        self._parse, self._on_change = parse, on_change
        self._task = asyncio.create_task(self._run())

    @property
    def is_refused(self) -> bool:
        """Whether gpuward lacks the right to watch this kind, or the cluster lacks the kind."""
        refusals = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
        return isinstance(self.error, ApiError) and self.error.code in refusals

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self) -> None:
        delay_s = 0.0
        while True:
            began = time.monotonic()
            try:
                await self._follow(await self._list())
            except SchedulerError as error:
                # An expired watch is no outage. A new list shows what it has missed.
                if not (isinstance(error, ApiError) and error.code == HTTPStatus.GONE):
                    self.error = error
            except Exception as error:
                cause = cause_of(error)
                self.error = SchedulerError(f"the Kubernetes API's answer is not valid ({cause})")
            if self.error:
                self.tried.set()
            if time.monotonic() - began > _MAX_RETRY_S:
                delay_s = 0.0
            max_s = _MAX_REFUSED_RETRY_S if self.is_refused else _MAX_RETRY_S
            delay_s = next_delay_s(delay_s, first_s=_MIN_GAP_S, max_s=max_s)
            await asyncio.sleep(delay_s * random.uniform(0.5, 1))  # so that nodes do not all ask

    async def _list(self) -> str:
        """Replace the objects once every page has come, and return the list's version."""
        listed: dict[str, T] = {}
        version = ""
        async for page in self._api.pages(self._path, self._selectors):
            listed |= {each["metadata"]["uid"]: self._parse(each) for each in page["items"] or ()}
            version = page["metadata"]["resourceVersion"]
        before, self.items = self.items, listed
        for uid in before.keys() | listed.keys():
            if before.get(uid) != listed.get(uid):
                self._on_change(before.get(uid), listed.get(uid))
        self.has_listed, self.error = True, None
        self.tried.set()
        return version

    async def _follow(self, version: str) -> None:
        while True:
            async for event in self._api.events(self._path, self._selectors, version, _WATCH_S):
                version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self._apply(event["object"], is_deleted=event["type"] == "DELETED")
            await asyncio.sleep(_MIN_GAP_S)

    def _apply(self, raw: Json, *, is_deleted: bool) -> None:
        uid, new = raw["metadata"]["uid"], self._parse(raw)
        old, self.items[uid] = self.items.get(uid), new
        if new != old:
            self._on_change(old, new)
        if is_deleted:
            self._on_change(self.items.pop(uid), None)
