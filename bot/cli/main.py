"""The commands and their options."""

import sys
from pathlib import Path
from typing import Annotated

import typer

# Rich would double the time that help takes.
app = typer.Typer(
    help="Watch GPU training runs, and save a run before stopping it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Default: ~/.config/gpuward/config.toml."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BotUrl = Annotated[
    str | None, typer.Option("--url", help="A bot on another machine; needs server.admin_token.")
]
RunName = Annotated[str, typer.Argument(help="A job id, node:pid, a pid or a name.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gpuward {version('gpuward')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def serve(
    config: ConfigFile = None,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append every event here, for `replay`.")
    ] = None,
) -> None:
    """Run the bot, with a collector for this machine."""
    from bot.cli import running

    running.serve(config, record)


@app.command()
def demo(config: ConfigFile = None) -> None:
    """Show a stall, a slowdown, a clash and a cancel, on simulated GPUs."""
    from bot.cli import running

    running.demo(config)


@app.command()
def gpus(
    run: RunName = "", config: ConfigFile = None, as_json: AsJson = False, url: BotUrl = None
) -> None:
    """Ask the running bot about every GPU, or one run."""
    from bot.cli import asking

    asking.gpus(run, config, url, as_json=as_json)


@app.command()
def cancel(
    run: RunName = "",
    save: Annotated[bool, typer.Option("--save", help="Save and cancel, without asking.")] = False,
    after_checkpoint: Annotated[
        bool, typer.Option("--after-checkpoint", help="Cancel after the next checkpoint.")
    ] = False,
    now: Annotated[bool, typer.Option("--now", help="Cancel now, losing unsaved work.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
    url: BotUrl = None,
) -> None:
    """Ask the running bot to stop a run. Shows what would stop, and asks how."""
    from bot.cli import asking

    ways = {"save": save, "next_checkpoint": after_checkpoint, "now": now}
    chosen = [way for way, given in ways.items() if given]
    if len(chosen) > 1 or (chosen and not run):
        raise typer.BadParameter("name a run, with one of --save, --after-checkpoint and --now")
    asking.cancel(run, next(iter(chosen), None), config, url, as_json=as_json)


@app.command()
def inspect(
    target: Annotated[str, typer.Argument(metavar="LOG|FOLDER|PID")],
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show what gpuward understands of a log, an output folder or a process."""
    from bot.cli import inspection

    inspection.show(target, config, as_json=as_json)


@app.command()
def replay(
    trace: Annotated[Path, typer.Argument(help="Events as JSON Lines, from `serve --record`.")],
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Run the rules over recorded events, to try settings on your own history."""
    from bot.cli import reports

    reports.replay(trace, config, as_json=as_json)


@app.command()
def manifest(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Print the Slack app's manifest, and a link that creates the app."""
    from bot.cli import reports

    reports.manifest(config, as_json=as_json)


def main() -> None:
    # A name or a log may hold what this terminal's encoding lacks.
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    app()
