"""Holds the watches of a cluster, and remembers the pods that have just been deleted."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from collectors.common.units import MINUTE
from collectors.config import CollectorSettings
from collectors.events import PodStop
from collectors.schedulers.base import SchedulerError
from collectors.schedulers.kubernetes.api import Api, Json
from collectors.schedulers.kubernetes.kinds import POD, Kind
from collectors.schedulers.kubernetes.objects import (
    Controller,
    Node,
    Ref,
    dig,
    parse_controller,
    parse_node,
    reason_in,
)
from collectors.schedulers.kubernetes.pods import Pod, parse_pod
from collectors.schedulers.kubernetes.watch import Watch

KEEP_ENDED_S = 10 * MINUTE  # how long a pod that has ended stays in the queue

_MAX_DELETED_PODS = 20_000
_MAX_DELETED_CONTROLLERS = 5000
_MAX_DEPTH = 5  # of controllers above a pod


class Cluster:
    """The cluster as last seen. Unless `poll_scheduler` is set, only this node's pods are seen."""

    def __init__(self, api: Api, settings: CollectorSettings) -> None:
        self.changed = asyncio.Event()  # set by any change that the queue may show
        self.is_whole = bool(settings.poll_scheduler)
        self._api, self._settings = api, settings
        self._deleted: dict[str, Pod] = {}  # by UID, oldest first
        self._deleted_controllers: dict[str, Controller] = {}  # by UID, oldest first
        self._controllers: dict[Kind, Watch[Controller]] = {}
        own = None if self.is_whole else {"fieldSelector": f"spec.nodeName={settings.node}"}
        parse = partial(parse_pod, settings.kubernetes, settings.node)
        self.pods = Watch(api, "/api/v1/pods", parse, self._note_pod, own)
        self._nodes: Watch[Node] | None = None
        self._evictions: Watch[tuple[str, str]] | None = None
        if self.is_whole:
            self._nodes = Watch(api, "/api/v1/nodes", parse_node, self._note_change)
            # Only an event shows the eviction of a pod that then exits with status 0.
            evicted = {"fieldSelector": "reason=Evicted"}
            self._evictions = Watch(api, "/api/v1/events", _eviction, self._note_change, evicted)

    @property
    def nodes(self) -> list[Node]:
        return list(self._nodes.items.values()) if self._nodes else []

    async def current(self) -> None:
        """Wait for the first lists. Raises `SchedulerError` if what is held may be out of date.

        Without the right to watch some kind of controller, gpuward goes by those pods alone.
        """
        needed: list[Watch[Any] | None] = [self.pods, self._nodes]
        for watch in filter(None, needed):
            await watch.tried.wait()
            if watch.error:
                raise SchedulerError(str(watch.error))
        while new := [each for each in self._controllers.values() if not each.tried.is_set()]:
            await new[0].tried.wait()
        for each in self._controllers.values():
            if each.error and not each.is_refused:
                raise SchedulerError(str(each.error))

    def all_pods(self) -> list[Pod]:
        """Return every pod, with those that held GPUs and were deleted a short while ago."""
        while self._deleted:
            uid, oldest = next(iter(self._deleted.items()))
            is_recent = time.time() - (oldest.ended or 0) < KEEP_ENDED_S
            if is_recent and len(self._deleted) <= _MAX_DELETED_PODS:
                break
            del self._deleted[uid]
        pods = self._deleted | self.pods.items
        for uid, reason in self._evictions.items.values() if self._evictions else ():
            if (pod := pods.get(uid)) and pod.phase == "Succeeded" and pod.ended:
                stop = PodStop(kind="evicted", time=pod.ended, text=f"pod {pod.ref.name}: {reason}")
                pods[uid] = replace(pod, stops=(*pod.stops, stop))
        return list(pods.values())

    def above(self, pod: Pod) -> Iterator[tuple[Ref, Controller | None]]:
        """Yield the pod's controllers, nearest first. The last is None if it cannot be read."""
        ref = pod.parent
        for _ in range(_MAX_DEPTH):
            if ref is None:
                return
            watch = self._watch_of(ref)
            controller = watch.items.get(ref.uid) if watch else None
            yield ref, controller
            ref = controller.parent if controller else None

    def deleted_from(self, ref: Ref | None) -> Iterator[Controller]:
        """Yield a deleted controller and the deleted ones above it, as they were last seen."""
        for _ in range(_MAX_DEPTH):
            if ref is None or (controller := self._deleted_controllers.get(ref.uid)) is None:
                return
            yield controller
            ref = controller.parent

    def is_watched(self, ref: Ref) -> bool:
        """Whether such an object would be known if it existed."""
        watch = self._watch_of(ref)
        return watch is not None and watch.has_listed and not watch.error

    async def watch_above(self, pod: Pod) -> None:
        """Watch the kinds of the pod's controllers, and wait for their first lists."""
        for _ in range(_MAX_DEPTH):
            for ref, _controller in self.above(pod):
                self._start_watch(ref)
            await self.current()

    async def close(self) -> None:
        watches: list[Watch[Any] | None] = [self.pods, self._nodes, self._evictions]
        for watch in filter(None, [*watches, *self._controllers.values()]):
            await watch.close()

    def _watch_of(self, ref: Ref) -> Watch[Controller] | None:
        kind = ref.known_kind
        return self._controllers.get(kind) if kind else None

    def _start_watch(self, ref: Ref) -> None:
        """Watch a kind from when it is first met, since most clusters have only a few of them."""
        kind = ref.known_kind
        if self.is_whole and kind and kind is not POD and kind not in self._controllers:
            path = f"/apis/{ref.api_version}/{kind.plural}"
            parse = partial(parse_controller, kind, self._settings.kubernetes)
            self._controllers[kind] = Watch(self._api, path, parse, self._note_controller)

    def _note_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if pod is None or pod.gpus == 0:
            return
        self.changed.set()
        if new is None:
            self._deleted[pod.ref.uid] = _after_deletion(pod)
            return
        if old and new.is_deleted:
            self.pods.items[new.ref.uid] = replace(new, stops=_stops_until_deletion(old, new))
        if new.parent:
            self._start_watch(new.parent)

    def _note_controller(self, old: Controller | None, new: Controller | None) -> None:
        self.changed.set()
        if old and new is None:  # its pods outlast it, and may not name their owner themselves
            self._deleted_controllers[old.uid] = old
            if len(self._deleted_controllers) > _MAX_DELETED_CONTROLLERS:
                del self._deleted_controllers[next(iter(self._deleted_controllers))]
        if new and new.parent:
            self._start_watch(new.parent)

    def _note_change(self, _old: object, _new: object) -> None:
        self.changed.set()


def _stops_until_deletion(old: Pod, new: Pod) -> tuple[PodStop, ...]:
    """Return the stops of a pod that is being deleted. How it exits from then on is no cause."""
    if not old.is_live:
        return old.stops
    kinds = {stop.kind for stop in old.stops}
    return (*old.stops, *(stop for stop in new.stops if stop.kind not in kinds))


def _after_deletion(pod: Pod) -> Pod:
    now, stops = time.time(), pod.stops
    if not pod.is_live:
        return replace(pod, is_deleted=True, ended=pod.ended or now)
    if not pod.is_deleted:  # the watch was down during its deletion
        stops = (*stops, PodStop(kind="deleted", time=now, text=f"pod {pod.ref.name} is gone"))
    return replace(pod, is_deleted=True, ended=now, phase="Failed", stops=stops)


def _eviction(event: Json) -> tuple[str, str]:
    return dig(event, "involvedObject", "uid") or "", reason_in(event)
