"""The folder of cases. A case is NAME.jsonl.gz, its events, and once answered also NAME.json."""

import os
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from bot.alerts.alert import Alert
from collectors.common.units import DAY, MIB
from collectors.events import UnixSeconds

FOLDER = "feedback"  # in the state folder
ANSWER, EVENTS = ".json", ".jsonl.gz"

_MAX_BYTES = 256 * MIB
_MAX_CASES = 5000
_UNANSWERED_S = 30 * DAY  # the store then forgets the alert, so it can no longer be answered


class Answer(BaseModel):
    """An alert, and whether a person found it right."""

    alert: str
    rule: str
    run: str
    title: str
    fired_at: UnixSeconds
    right: bool
    by: str


def answer_of(alert: Alert) -> Answer:
    assert alert.feedback and alert.card, "only an alert that has fired can be answered"
    return Answer(
        alert=alert.id,
        rule=alert.rule,
        run=alert.subject.run or "",
        title=alert.card.title,
        fired_at=alert.fired_at or 0,
        right=alert.feedback.right,
        by=alert.feedback.by,
    )


def case_name(alert: Alert) -> str:
    """The name of an alert's files. Names sort by age."""
    fired = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(alert.fired_at))
    return f"{fired}-{alert.rule}-{alert.id}"


@dataclass
class _Stored:
    """What the folder holds of one case."""

    size_bytes: int = 0
    written_at: float = 0.0
    answered: bool = False


class CaseFolder:
    """Writes cases, and deletes old ones. Its methods block, and raise `OSError`."""

    def __init__(self, state_dir: Path, keep_s: float) -> None:
        self.path, self._keep_s = state_dir / FOLDER, keep_s

    def start_events(self, name: str, data: bytes) -> None:
        self._create(name + EVENTS).write_bytes(data)

    def add_events(self, name: str, data: bytes) -> bool:
        """Add to a case's events. Returns false if they have been deleted."""
        try:
            handle = os.open(self.path / (name + EVENTS), os.O_WRONLY | os.O_APPEND)
        except FileNotFoundError:
            return False
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        return True

    def write_answer(self, name: str, answer: Answer) -> None:
        # It is renamed into place, so that a full disk cannot destroy an earlier answer.
        unfinished = self._create("answer.tmp")
        unfinished.write_text(f"{answer.model_dump_json(indent=2)}\n", encoding="utf-8")
        unfinished.replace(self.path / (name + ANSWER))

    def prune(self) -> None:
        """Delete expired cases and, while the folder is too large, the oldest: unanswered first."""
        cases: dict[str, _Stored] = defaultdict(_Stored)
        for suffix in (ANSWER, EVENTS):
            for path in self.path.glob(f"*{suffix}"):
                status, case = path.stat(), cases[path.name.removesuffix(suffix)]
                case.size_bytes += status.st_size
                case.written_at = max(case.written_at, status.st_mtime)
                case.answered |= suffix == ANSWER
        size_bytes, count = sum(case.size_bytes for case in cases.values()), len(cases)
        for name, case in sorted(cases.items(), key=lambda item: (item[1].answered, item[0])):
            keep_s = self._keep_s if case.answered else _UNANSWERED_S
            is_expired = time.time() - case.written_at > keep_s
            if is_expired or size_bytes > _MAX_BYTES or count > _MAX_CASES:
                for suffix in (ANSWER, EVENTS):
                    (self.path / (name + suffix)).unlink(missing_ok=True)
                size_bytes, count = size_bytes - case.size_bytes, count - 1

    def _create(self, file_name: str) -> Path:
        """Create a file that only the bot's account can read, as events hold command lines."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        (path := self.path / file_name).touch(mode=0o600)
        return path
