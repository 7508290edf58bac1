"""A small API server that serves lists and watches of objects recorded from a real Kubernetes."""

import asyncio
import copy
import json
import time
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

from aiohttp import web

_RECORDED = Path(__file__).parents[1] / "collectors/schedulers/samples/kubernetes.jsonl"


def recorded(kind, name=None):
    """The recorded objects of a kind, or the one with this name. They have only just ended."""
    text = _RECORDED.read_text()
    objects = [json.loads(line) for line in text.splitlines()]
    first = min(each["metadata"]["creationTimestamp"] for each in objects if each["kind"] == "Pod")
    shift_s = time.time() - 200 - datetime.fromisoformat(first).timestamp()

    def shifted(fields):
        for key, value in fields.items():
            if key.endswith(("Timestamp", "Time", "At")) and value:
                moment = datetime.fromisoformat(value).timestamp() + shift_s
                fields[key] = datetime.fromtimestamp(int(moment), UTC).isoformat()
        return fields

    objects = [json.loads(line, object_hook=shifted) for line in text.splitlines()]
    found = [each for each in objects if each["kind"] == kind]
    return next(each for each in found if each["metadata"]["name"] == name) if name else found


def changed(raw, name, **metadata):
    """A copy of an object, with another name and UID."""
    raw = copy.deepcopy(raw)
    raw["metadata"] |= {"name": name, "uid": f"uid-{name}"} | metadata
    return raw


class ApiStandIn:
    """Set `objects` by plural. `status` makes every list fail, and `send` feeds the watches."""

    def __init__(self):
        self.objects, self.status, self.requests = defaultdict(list), None, []
        self._watches = defaultdict(list)

    async def start(self, kubeconfig):
        app = web.Application()
        app.router.add_get("/{path:.*}", self._get)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        server = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server}}],
            "users": [{"name": "test", "user": {"token": "test"}}],
        }
        kubeconfig.write_text(json.dumps(config))

    async def stop(self):
        await self._runner.cleanup()

    def is_watched(self, plural):
        return bool(self._watches[plural])

    def send(self, plural, kind, raw):
        for queue in self._watches[plural]:
            queue.put_nowait({"type": kind, "object": raw})
        if kind == "ERROR":
            self._watches[plural].clear()

    async def _get(self, request):
        plural, query = request.path.rpartition("/")[2], request.query
        self.requests.append((plural, dict(query)))
        if self.status:
            return web.json_response({"message": "it is down"}, status=self.status)
        if "watch" not in query:
            start, objects = int(query.get("continue", 0)), self.objects[plural]
            end = start + int(query["limit"])
            metadata = {"resourceVersion": "1", "continue": str(end) if end < len(objects) else ""}
            return web.json_response({"metadata": metadata, "items": objects[start:end]})
        response, queue = web.StreamResponse(), asyncio.Queue()
        await response.prepare(request)
        self._watches[plural].append(queue)
        while event := await queue.get():
            await response.write(json.dumps(event, ensure_ascii=False).encode() + b"\n")
        return response
