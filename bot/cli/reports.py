"""`gpuward manifest` and `gpuward replay`: commands that print a report and need no running bot."""

import json
import sys
import time
from io import TextIOWrapper
from pathlib import Path

import webencodings

from bot.alerts.alert import AlertChange
from bot.cli.cases import holds_cases, replay_cases
from bot.cli.errors import UsageError, plain_errors
from bot.config import load_config
from bot.replay import BadTraceError, bounded_lines
from bot.replay import replay as replay_lines
from bot.slack import manifest as slack_app
from bot.text.cards import strip_control_chars
from collectors.common.units import plural


def manifest(config_file: Path | None, *, as_json: bool, post_only: bool) -> None:
    """Print the Slack app's manifest, as YAML or JSON."""
    with plain_errors():
        settings = load_config(config_file).slack
    if as_json:
        print(json.dumps(slack_app.manifest(settings, post_only=post_only), indent=2))
    else:
        print(slack_app.manifest_yaml(settings, post_only=post_only))


def replay(
    trace: Path | None, config_file: Path | None, *, as_json: bool, feedback: bool = False
) -> None:
    """Replay a trace, or the answered alerts at that path or, with `feedback`, the bot's own."""
    with plain_errors():
        if feedback or (trace and holds_cases(trace)):
            replay_cases(trace, load_config(config_file), as_json=as_json)
        elif trace:
            _replay_trace(trace, config_file, as_json=as_json)
        else:
            raise UsageError("Name a TRACE, or add --feedback for the alerts that were answered.")


def _replay_trace(trace: Path, config_file: Path | None, *, as_json: bool) -> None:
    """Print one line for each alert that fires or resolves in the trace."""

    def warn(problem: str) -> None:
        print(f"gpuward: {trace}: {problem}.", file=sys.stderr)

    fired = 0
    with _open_text(trace) as file:
        lines = bounded_lines(file)
        try:
            for timestamp, change in replay_lines(lines, load_config(config_file), warn):
                if change.what == "fired":
                    fired += 1
                print(_as_json(timestamp, change) if as_json else _as_line(timestamp, change))
        except BadTraceError as error:
            raise UsageError(f"{trace}: {error}. Each line must be one JSON event.") from None
    if not as_json:
        print(f"{plural(fired, 'alert')} in all.")


def _open_text(path: Path) -> TextIOWrapper:
    """Open a trace as UTF-8, or as UTF-16 if its byte order mark says so."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None
    _, encoding = webencodings.decode(file.peek(), webencodings.UTF8)
    return TextIOWrapper(file, encoding.codec_info.name, errors="replace")


def _as_json(timestamp: float, change: AlertChange) -> str:
    alert = change.alert
    return json.dumps(
        {
            "time": timestamp,
            "state": "firing" if change.what == "fired" else "resolved",
            "rule": alert.rule,
            "run": alert.subject.run,
            "nodes": list(alert.subject.nodes),
        }
    )


def _as_line(timestamp: float, change: AlertChange) -> str:
    alert = change.alert
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))
    title = alert.card.title if alert.card else ""
    if change.what == "fired":
        evidence = alert.card.lines[:1] if alert.card else ()
        text = ". ".join([title, *evidence])
    else:
        text = f"Resolved: {title}. {alert.ending}"
    return f"{when}  {alert.rule:<9}  {strip_control_chars(text)}"
