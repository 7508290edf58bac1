"""A `Timeline` whose collector answers the requests of a restart from a script."""

from dataclasses import dataclass, field

from bot.cancel.record import Cancel, Dispatch
from bot.commands.base import Caller
from bot.commands.router import Commands
from bot.engine import Engine, EngineState
from bot.store.codec import decode, encode
from collectors.requests import Answer
from tests.support.timeline import Timeline

ANA = Caller("ana", frozenset({"ana"}))
BO = Caller("bo", frozenset({"bo"}))
ADMIN = Caller("root", admin=True)
CHECKPOINT = {"path": "/out/checkpoint-900", "step": 900}


@dataclass
class Site(Timeline):
    """One run under a scripted collector. It is also the context of the commands."""

    # By a request's type, or by the step of a requeue: fields that replace the usual answer.
    answers: dict = field(default_factory=dict)

    def __post_init__(self):
        super().__post_init__()
        self.collectors, self.requests, self._pending = {"gpu1": None}, [], []
        self.described = {}

    def launch(self, name="train", **described):
        self.described = self.described | described
        self.engine.cluster.node("gpu1", self.now).source = "collector"
        self.run = self.start(name, **self.described)
        return self.run

    def trained(self, **described):
        self.season(self.launch(**described))
        return self

    def hang(self):
        self.run.hang()
        self.wait(4)
        return self

    def crash(self, kind="traceback", text="RuntimeError: connection reset", **status):
        error = {"kind": kind, "text": text}
        self.end(self.run, "failed", **(status or {"exit_code": 1, "error": error}))
        self.wait(0.5)
        return self

    def successor(self, **described):
        """Describe the run that the latest restart has started."""
        started = [each for each in self.requests if each.type == "start_again"][-1]
        return self.launch(f"train{len(self.requests)}", restart=started.cancel, **described)

    def wait(self, minutes):
        self._answer_all()
        self.play(minutes, self._answer_all)

    def reload(self):
        """Replace the engine with one that has only what would have been stored."""
        engine = self.engine

        def stored(records):
            return [decode(type(each), encode(each)) for each in records]

        cancels = {c.id: c for _, c in self.changes if isinstance(c, Cancel)}
        nodes, runs = engine.cluster.nodes.values(), engine.cluster.runs.values()
        state = EngineState(*map(stored, (nodes, runs, engine.alerts, cancels.values())))
        self.engine, self._pending = Engine(self.config, self.now, state), []

    @property
    def sent(self):
        """The kinds of request so far, without repeats in a row."""
        kinds = [getattr(each, "step", each.type) for each in self.requests]
        return [kind for n, kind in enumerate(kinds) if kinds[n - 1 : n] != [kind]]

    async def type(self, text, caller=ANA):
        return await Commands(self).run("gpus", text, caller)

    async def press(self, card, label, caller=ANA):
        (button,) = (each for each in card.buttons if each.label == label)
        return await Commands(self).press(button.action, button.value, caller)

    def card(self, words):
        return next(each.card for each in self.messages if words in each.card.title)

    def keep(self, changes):
        changes = list(changes)
        super().keep(changes)
        self._pending += [each.request for each in changes if isinstance(each, Dispatch)]

    commit = keep

    def clock(self):
        return self.now

    async def ask(self, _node, request):
        return self._answer(request)

    def _answer_all(self):
        pending, self._pending = self._pending, []
        for request in pending:
            self.requests.append(request)
            if request.type == "end" and self.run in self.runs:
                self.end(self.run, "failed", signal="SIGKILL")
            self.keep(self.engine.cancels.note_answer(self._answer(request), self.now))

    def _answer(self, request):
        gone = {"status": {"ranks_alive": 0, "processes_alive": 0}}
        relaunch = {"checkpoint": CHECKPOINT, "pid": 4242}
        usual = {
            "plan_restart": {"plan": {"checkpoint": CHECKPOINT, "command": "python t.py --resume"}},
            "verify": gone,
            "end": gone,
            "start_again": {"relaunch": relaunch},
            "check_resume": {"relaunch": relaunch | {"verdict": "resumed", "step": 905}},
            "check": {"requeue": {"done": True, "attempt": "0", "avoidable": ["gpu1"]}},
            "hold": {"requeue": {"done": True}},
            "release": {"requeue": {"done": True}},
            "end_job": {"job_over": True},
        }
        kind = getattr(request, "step", request.type)
        return Answer.model_validate(
            {"id": request.id} | self.answers.get(kind, usual.get(kind, {}))
        )


def verdict(name, **more):
    """An answer to `CheckResume`."""
    return {"relaunch": {"checkpoint": CHECKPOINT, "pid": 4242, "verdict": name} | more}
