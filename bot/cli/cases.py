"""`gpuward replay` on answered alerts: what other settings would have made of each, and totals."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bot.cli.errors import UsageError
from bot.clock import date_and_time
from bot.config import Config, load_config
from bot.feedback.folder import ANSWER, EVENTS, FOLDER, Answer
from bot.feedback.trial import Trial, try_case
from bot.text.cards import strip_control_chars
from collectors.common.units import format_duration, plural

# What can become of an alert, by the keys of the JSON totals, with its words.
_UNKNOWN = {"undecided": "undecided", "not_reproduced": "not reproduced"}
_OF_FALSE = {"avoided": "avoided", "still_fire": "still firing", **_UNKNOWN}
_OF_TRUE = {"kept": "kept", "delayed": "delayed", "lost": "lost", **_UNKNOWN}
_SAME_TIME_S = 1.0


def holds_cases(path: Path) -> bool:
    """Whether the path is a folder or a case's file, and so not a plain trace."""
    try:
        events = path.with_name(_case_name(path) + EVENTS) if path.name else path
        return path.is_dir() or path == events or (path.suffix == ANSWER and events.exists())
    except OSError:
        return False  # opening it as a trace reports the error


def replay_cases(path: Path | None, config: Config, *, as_json: bool) -> None:
    """Replay the answered alerts at `path`, or else the bot's own. Raises `ConfigError`."""
    false: Counter[str] = Counter()
    true: Counter[str] = Counter()
    for file, answer in _answers(path or _own_folder(config)).items():
        trial = try_case(answer, file.with_name(_case_name(file) + EVENTS), config)
        (true if answer.right else false)[_outcome(answer, trial)] += 1
        print(json.dumps(_as_json(file, answer, trial)) if as_json else _as_text(answer, trial))
    if as_json:
        totals = {
            "false_alarms": {key: false[key] for key in _OF_FALSE},
            "true_alerts": {key: true[key] for key in _OF_TRUE},
        }
        print(json.dumps({"type": "totals", **totals}))
    else:
        print(_total("false alarm", false, _OF_FALSE))
        print(_total("true alert", true, _OF_TRUE))


def _own_folder(config: Config) -> Path:
    """The bot's folder of cases. A file with only the settings on trial need not name it."""
    if "state_dir" not in config.server.model_fields_set:
        config = load_config()
    return config.server.state_dir / FOLDER


def _case_name(file: Path) -> str:
    return file.name.removesuffix(EVENTS).removesuffix(ANSWER)


def _answers(path: Path) -> dict[Path, Answer]:
    """The answers in a folder of cases or a state folder, oldest first, or that of one case."""
    try:
        if path.is_dir():
            folder = path / FOLDER if (path / FOLDER).is_dir() else path
            files = sorted(file for file in folder.iterdir() if file.suffix == ANSWER)
        else:
            files = list(filter(Path.exists, [path.with_name(_case_name(path) + ANSWER)]))
    except OSError as error:
        raise UsageError(
            f"{path}: cannot be read: {error.strerror}. Run this as the bot's account."
        ) from None
    answers = {file: answer for file in files if (answer := _read_answer(file))}
    if not answers:
        raise UsageError(
            f'{path}: no answered alert is there. Once someone has answered "Was this right?", '
            f"the alert is kept in the folder `{FOLDER}` under the bot's server.state_dir."
        )
    return answers


def _read_answer(file: Path) -> Answer | None:
    try:
        return Answer.model_validate_json(file.read_bytes())
    except (OSError, ValidationError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not an alert's answer"
        print(strip_control_chars(f"gpuward: {file} was skipped: {reason}."), file=sys.stderr)
        return None


def _outcome(answer: Answer, trial: Trial) -> str:
    if trial.result == "silent":
        return "lost" if answer.right else "avoided"
    if trial.delay_s is None:
        return trial.result
    if not answer.right:
        return "still_fire"
    return "delayed" if trial.delay_s >= _SAME_TIME_S else "kept"


def _as_json(file: Path, answer: Answer, trial: Trial) -> dict[str, Any]:
    return {
        "type": "case",
        "file": str(file),
        **answer.model_dump(),
        "outcome": _outcome(answer, trial),
        "fires_at": None if trial.delay_s is None else answer.fired_at + trial.delay_s,
        "delay_s": trial.delay_s,
        "followed_s": trial.followed_s,
        "problem": trial.problem,
    }


def _as_text(answer: Answer, trial: Trial) -> str:
    head = f"{date_and_time(answer.fired_at)}  {answer.rule:<5}  {answer.title}"
    said = f"{'Right' if answer.right else 'Wrong'}, says {answer.by}."
    return f"{strip_control_chars(head)}\n  {strip_control_chars(said)} {_finding(answer, trial)}"


def _finding(answer: Answer, trial: Trial) -> str:
    if trial.problem:
        return f"Not reproduced: {trial.problem}."
    if trial.delay_s is None:
        followed = format_duration(trial.followed_s or 0)
        if trial.result == "undecided":
            end = "the run was cancelled" if trial.run_ended else "its events end"
            return f"Undecided: it would not have fired yet when {end}, {followed} later."
        word = "Lost" if answer.right else "Avoided"
        end = "before the run ended" if trial.run_ended else "that followed"
        return f"{word}: it would not have fired in the {followed} {end}."
    if abs(trial.delay_s) < _SAME_TIME_S:
        return "It would still fire, at the same time."
    gap = format_duration(abs(trial.delay_s))
    if trial.delay_s > 0:
        return f"It would still fire, {gap} later."
    return f"It would still fire, {'at least ' if trial.at_start else ''}{gap} sooner."


def _total(noun: str, counts: Counter[str], words: dict[str, str]) -> str:
    if not counts:
        return f"No {noun}s."
    shown = (key for key in words if counts[key] or key not in _UNKNOWN)
    parts = ", ".join(f"{counts[key]:,} {words[key]}" for key in shown)
    return f"{plural(counts.total(), noun)}: {parts}."
