"""Commands that print a report and need no bot."""

import codecs
import json
import sys
import time
from io import TextIOWrapper
from pathlib import Path

from bot.alerts.alert import AlertChange
from bot.cards import harmless
from bot.cli.errors import UsageError, plain_errors
from bot.config import load_config
from bot.replay import BadTraceError
from bot.replay import replay as replay_lines
from bot.slack import manifest as slack_app
from collectors.units import plural


def manifest(config_file: Path | None, *, as_json: bool, post_only: bool) -> None:
    with plain_errors():
        settings = load_config(config_file).slack
    if as_json:
        print(json.dumps(slack_app.manifest(settings, post_only=post_only), indent=2))
    else:
        print(slack_app.manifest_yaml(settings, post_only=post_only))


def replay(trace: Path, config_file: Path | None, *, as_json: bool) -> None:
    def warn(problem: str) -> None:
        print(f"gpuward: {trace}: {problem}.", file=sys.stderr)

    fired = 0
    with plain_errors(), _open_text(trace) as lines:
        try:
            for moment, change in replay_lines(lines, load_config(config_file), warn):
                fired += change.what == "fired"
                print(_as_json(moment, change) if as_json else _as_line(moment, change))
        except BadTraceError as error:
            raise UsageError(f"{trace}: {error}. Each line must be one JSON event.") from None
    if not as_json:
        print(f"{plural(fired, 'alert')} in all.")


def _open_text(path: Path) -> TextIOWrapper:
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None
    is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def _as_json(moment: float, change: AlertChange) -> str:
    alert = change.alert
    about = {"run": alert.subject.run, "nodes": list(alert.subject.nodes)}
    return json.dumps(
        {
            "time": moment,
            "state": "firing" if change.what == "fired" else "resolved",
            "rule": alert.rule,
        }
        | about
    )


def _as_line(moment: float, change: AlertChange) -> str:
    alert, when = change.alert, time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
    title, *evidence = (alert.card.title, *alert.card.lines[:1]) if alert.card else [""]
    said = (
        ". ".join([title, *evidence])
        if change.what == "fired"
        else f"Resolved: {title}. {alert.ending}"
    )
    return f"{when}  {alert.rule:<9}  {harmless(said)}"
