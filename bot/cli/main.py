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
    typer.Option(
        "--config",
        metavar="FILE",
        help="Default: $GPUWARD_CONFIG, ~/.config/gpuward/config.toml or /etc/gpuward/config.toml.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BotUrl = Annotated[
    str | None,
    typer.Option(
        "--url", metavar="URL", help="A bot on another machine; needs server.admin_token."
    ),
]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A job id, node:pid, a pid or a name.")]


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
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Send everything to the first admin; cancel nothing.")
    ] = False,
) -> None:
    """Run the bot, with a collector for this machine."""
    from bot.cli import running

    running.serve(config, record, shadow=shadow)


@app.command()
def demo(config: ConfigFile = None) -> None:
    """Show alerts and a cancel on simulated GPUs."""
    from bot.cli import running

    running.demo(config)


@app.command()
def gpus(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="RUN|NODE|SUBCOMMAND", help="Try `help`.")
    ] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
    url: BotUrl = None,
) -> None:
    """Ask the running bot about every GPU, or one run."""
    from bot.cli import asking

    asking.gpus(" ".join(words or ()), config, url, as_json=as_json)


@app.command()
def cancel(
    run: RunName = "",
    save: Annotated[bool, typer.Option("--save", help="Save and cancel.")] = False,
    after_checkpoint: Annotated[
        bool, typer.Option("--after-checkpoint", help="Cancel after the next checkpoint.")
    ] = False,
    now: Annotated[bool, typer.Option("--now", help="Cancel now, losing unsaved work.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
    url: BotUrl = None,
) -> None:
    """Ask the running bot to stop a run. Unless given a way, it asks for one."""
    from bot.cli import asking

    ways = {"save": save, "next_checkpoint": after_checkpoint, "now": now}
    chosen = [way for way, given in ways.items() if given]
    if len(chosen) > 1 or (chosen and not run):
        raise typer.BadParameter("name a run, with one of --save, --after-checkpoint and --now")
    asking.cancel(run, next(iter(chosen), None), config, url, as_json=as_json)


@app.command()
def scan(
    hosts: Annotated[
        list[str] | None,
        typer.Argument(metavar="HOST", help="Such as 'gpu[01-16]'. Default: ssh.hosts."),
    ] = None,
    samples: Annotated[int, typer.Option(metavar="N", min=1, help="Readings of each host.")] = 3,
    interval: Annotated[str, typer.Option(metavar="TIME", help="Between readings.")] = "1s",
    scheduler_host: Annotated[
        str | None, typer.Option(metavar="HOST", help="Run the scheduler's commands there.")
    ] = None,
    scheduler_path: Annotated[
        str | None, typer.Option(metavar="DIR", help="The folder that holds those commands.")
    ] = None,
    scheduler_env: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="A variable for them; repeatable.")
    ] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show who uses other hosts' GPUs, through ssh. It needs no bot."""
    from bot.cli import scanning

    scheduler = scanning.SchedulerOptions(scheduler_host, scheduler_path, scheduler_env or ())
    scanning.scan(hosts or (), samples, interval, scheduler, config, as_json=as_json)


@app.command()
def watch(
    job: Annotated[str | None, typer.Option(metavar="ID", help="Follow this job.")] = None,
    log: Annotated[
        Path | None,
        typer.Option(metavar="GLOB", envvar="GPUWARD_LOG", help="Follow its newest match."),
    ] = None,
    output_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", envvar="GPUWARD_OUTPUT_DIR", help="Where it saves."),
    ] = None,
    log_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append what is printed here too.")
    ] = None,
    interval: Annotated[
        str | None, typer.Option(metavar="TIME", help="Default: collector.interval.")
    ] = None,
    run_name: Annotated[
        str | None, typer.Option(metavar="NAME", envvar="GPUWARD_RUN_NAME", help="What to call it.")
    ] = None,
    stall_after: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            envvar="GPUWARD_STALL_AFTER",
            help="This long without progress is a stall.",
        ),
    ] = None,
    keep_under: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", envvar="GPUWARD_KEEP_UNDER", help="Exit 0 if its epochs are this quick."
        ),
    ] = None,
    cancel_over: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", envvar="GPUWARD_CANCEL_OVER", help="Cancel it if they take this long."
        ),
    ] = None,
    auto_cancel: Annotated[
        str,
        typer.Option(
            metavar="RULES", envvar="GPUWARD_AUTO_CANCEL", help="Cancel it on these alerts."
        ),
    ] = "",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be cancelled.")
    ] = False,
    quiet: Annotated[
        bool, typer.Option("--quiet", envvar="GPUWARD_QUIET", help="Raise no alerts.")
    ] = False,
    config: ConfigFile = None,
) -> None:
    """Follow one run until it ends. Exits 0 if it finished, and 1 if not."""
    from bot.cli import watching

    policy = watching.Limits(stall_after, keep_under, cancel_over, auto_cancel, dry_run, quiet)
    flags = watching.Flags(job, log, output_dir, log_file, interval, run_name, policy)
    watching.watch(flags, config)


@app.command()
def inspect(
    target: Annotated[str, typer.Argument(metavar="LOG|FOLDER|PID")],
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show what is understood of a log, a folder or a process."""
    from bot.cli import inspection

    inspection.show(target, config, as_json=as_json)


@app.command()
def replay(
    trace: Annotated[
        Path, typer.Argument(metavar="TRACE", help="Events as JSON Lines, from `serve --record`.")
    ],
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Run the rules over recorded events, to try settings."""
    from bot.cli import reports

    reports.replay(trace, config, as_json=as_json)


@app.command()
def manifest(
    config: ConfigFile = None,
    as_json: AsJson = False,
    post_only: Annotated[
        bool, typer.Option("--post-only", help="An app with no commands, for a personal bot.")
    ] = False,
) -> None:
    """Print the Slack app's manifest, and a link that creates the app."""
    from bot.cli import reports

    reports.manifest(config, as_json=as_json, post_only=post_only)


@app.command()
def doctor(
    config: ConfigFile = None,
    as_json: AsJson = False,
    send_test: Annotated[bool, typer.Option("--send-test", help="Post a test alert.")] = False,
) -> None:
    """Check the set-up, and say how to mend what is wrong."""
    from bot.cli import doctoring

    doctoring.doctor(config, send_test=send_test, as_json=as_json)


@app.command()
def hook(config: ConfigFile = None) -> None:
    """Print a module that lets your own loop save on SIGTERM."""
    from bot.hook import source

    print(source(), end="")


def main() -> None:
    # A name or a log may hold what this terminal's encoding lacks.
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    app()
