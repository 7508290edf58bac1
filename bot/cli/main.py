"""Declares the commands of `gpuward` and their options. A command's docstring is its help text."""

import atexit
import gc
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from bot.cli import claim_options
from bot.cli.options import AsJson, BotUrl, ConfigFile

# Rich formatting is off, because it would double the time that `--help` takes.
app = typer.Typer(
    help="Watch GPU training runs, and save a run before stopping it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

RunName = Annotated[
    str,
    typer.Argument(
        metavar="RUN",
        help="The run to cancel: a job id, node:pid, a pid or a name. Omit it to list the runs.",
    ),
]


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
    # A file of variables can leave a space or a carriage return after each value. This runs before
    # a command's options are read from the environment, where an empty variable counts as unset.
    for name, value in os.environ.items():
        if name.startswith("GPUWARD_"):
            os.environ[name] = value.strip()


@app.command()
def serve(
    config: ConfigFile = None,
    record: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Append every event to this file, for `gpuward replay`."),
    ] = None,
    shadow: Annotated[
        bool,
        typer.Option(
            "--shadow",
            help="Shadow mode: send every message to the first admin, and cancel nothing.",
        ),
    ] = False,
) -> None:
    """Run the bot, with a collector for this machine."""
    from bot.cli import serve as command

    command.serve(config, record, shadow=shadow)


@app.command()
def demo(config: ConfigFile = None) -> None:
    """Show alerts and a cancel on simulated GPUs."""
    from bot.cli import serve as command

    command.demo(config)


@app.command()
def gpus(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN|NODE|SUBCOMMAND",
            help="What to show. `gpuward gpus help` lists the subcommands.",
        ),
    ] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
    url: BotUrl = None,
) -> None:
    """Show every GPU, or one run or node. Needs a running bot."""
    from bot.cli import client

    client.gpus(" ".join(words or ()), config, url, as_json=as_json)


@app.command()
def cancel(
    run: RunName = "",
    save: Annotated[
        bool, typer.Option("--save", help="Make the run save a checkpoint, then stop it.")
    ] = False,
    after_checkpoint: Annotated[
        bool,
        typer.Option(
            "--after-checkpoint", help="Wait for the run's next checkpoint, then stop it."
        ),
    ] = False,
    now: Annotated[bool, typer.Option("--now", help="Cancel now, losing unsaved work.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
    url: BotUrl = None,
) -> None:
    """Stop a run. Needs a running bot.

    Without --save, --after-checkpoint or --now, a menu asks how to stop the run.
    """
    from bot.cli import client

    ways = {"save": save, "next_checkpoint": after_checkpoint, "now": now}
    chosen = [way for way, given in ways.items() if given]
    if len(chosen) > 1 or (chosen and not run):
        raise typer.BadParameter("name a run, with one of --save, --after-checkpoint and --now")
    client.cancel(run, next(iter(chosen), None), config, url, as_json=as_json)


@app.command()
def restart(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A job id, node:pid, pid or name.")],
    save: Annotated[
        bool, typer.Option("--save", help="Make the run save a checkpoint first.")
    ] = False,
    now: Annotated[bool, typer.Option("--now", help="Restart now, losing unsaved work.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
    url: BotUrl = None,
) -> None:
    """Start a hung or failed run again from its last checkpoint. Needs a running bot.

    Without --save or --now, it shows what would be run, and asks.
    """
    from bot.cli import client

    if save and now:
        raise typer.BadParameter("give either --save or --now")
    client.restart(run, "save" if save else "now" if now else None, config, url, as_json=as_json)


app.command()(claim_options.claim)
app.command()(claim_options.release)
app.command()(claim_options.claims)


@app.command()
def history(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[me|@USER|NODE|NAME] [PERIOD]", help="Whose runs, and how far back, as in 7d."
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Default: 40, or all with --json or --csv."),
    ] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    url: BotUrl = None,
) -> None:
    """List the runs that have ended. Needs a running bot."""
    from bot.cli import past

    if as_json and as_csv:
        raise typer.BadParameter("pass only one of --json and --csv")
    past.history(
        words or [], limit, "json" if as_json else "csv" if as_csv else "table", config, url
    )


@app.command()
def report(
    period: Annotated[
        str, typer.Argument(metavar="PERIOD", help="How far back to count. Default: 7d.")
    ] = "",
    config: ConfigFile = None,
    as_json: AsJson = False,
    url: BotUrl = None,
) -> None:
    """Show what the GPU-hours were spent on. Needs a running bot."""
    from bot.cli import past

    past.report(period, config, url, as_json=as_json)


@app.command()
def scan(
    hosts: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="HOST",
            help="Hosts or ranges, such as 'gpu[01-16]'. Default: the setting ssh.hosts.",
        ),
    ] = None,
    samples: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many samples to take of each host.")
    ] = 3,
    interval: Annotated[str, typer.Option(metavar="TIME", help="The time between samples.")] = "1s",
    scheduler_host: Annotated[
        str | None,
        typer.Option(
            metavar="HOST", help="Run the scheduler's commands on this host, through ssh."
        ),
    ] = None,
    scheduler_path: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The folder that holds the scheduler's commands."),
    ] = None,
    scheduler_env: Annotated[
        list[str] | None,
        typer.Option(
            metavar="K=V",
            help="An environment variable for the scheduler's commands. Can be repeated.",
        ),
    ] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show who uses other hosts' GPUs, through ssh. Needs no bot."""
    from bot.cli import scan as command

    scheduler = command.SchedulerOptions(scheduler_host, scheduler_path, scheduler_env or ())
    command.scan(hosts or (), samples, interval, scheduler, config, as_json=as_json)


@app.command()
def watch(
    job: Annotated[
        str | None, typer.Option(metavar="ID", help="Follow this Slurm or Grid Engine job.")
    ] = None,
    log: Annotated[
        Path | None,
        typer.Option(
            metavar="GLOB",
            envvar="GPUWARD_LOG",
            help="The run's log. With a glob, the newest match is followed.",
        ),
    ] = None,
    output_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            envvar="GPUWARD_OUTPUT_DIR",
            help="The folder in which the run saves checkpoints.",
        ),
    ] = None,
    log_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also append this command's output to this file."),
    ] = None,
    interval: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="The time between samples. Default: the setting collector.interval.",
        ),
    ] = None,
    run_name: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", envvar="GPUWARD_RUN_NAME", help="The name to show for the run."
        ),
    ] = None,
    stall_after: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            envvar="GPUWARD_STALL_AFTER",
            help="Report a stall after this long without progress.",
        ),
    ] = None,
    keep_under: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            envvar="GPUWARD_KEEP_UNDER",
            help="Speed gate: keep the run, and exit 0, if its epochs average this long or less.",
        ),
    ] = None,
    cancel_over: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            envvar="GPUWARD_CANCEL_OVER",
            help="Speed gate: cancel the job if its epochs average this long or more.",
        ),
    ] = None,
    auto_cancel: Annotated[
        str,
        typer.Option(
            metavar="RULES",
            envvar="GPUWARD_AUTO_CANCEL",
            help="Cancel the job if one of these rules fires, such as failed,stall.",
        ),
    ] = "",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Report what would be cancelled, but cancel nothing.")
    ] = False,
    quiet: Annotated[
        bool, typer.Option("--quiet", envvar="GPUWARD_QUIET", help="Raise no alerts.")
    ] = False,
    config: ConfigFile = None,
) -> None:
    """Follow one run until it ends.

    The exit status is 0 if the run finished or passed its speed gate, and 1 if not.
    """
    from bot.cli import watch as command

    limits = command.Limits(stall_after, keep_under, cancel_over, auto_cancel, dry_run, quiet)
    flags = command.Flags(job, log, output_dir, log_file, interval, run_name, limits)
    command.watch(flags, config)


@app.command()
def inspect(
    target: Annotated[
        str,
        typer.Argument(
            metavar="LOG|FOLDER|PID", help="A log file, an output folder or a process id."
        ),
    ],
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show what gpuward reads from a log, a folder or a process."""
    from bot.cli import inspection

    inspection.show(target, config, as_json=as_json)


@app.command()
def replay(
    trace: Annotated[
        Path | None,
        typer.Argument(
            metavar="TRACE",
            help="A file of events in JSON Lines, from `gpuward serve --record`. "
            "Or a folder of answered alerts, or one of its files.",
        ),
    ] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
    feedback: Annotated[
        bool, typer.Option("--feedback", help='Replay the alerts that "Was this right?" has kept.')
    ] = False,
) -> None:
    """Run the rules over recorded events, to try settings."""
    from bot.cli import reports

    reports.replay(trace, config, as_json=as_json, feedback=feedback)


@app.command()
def manifest(
    config: ConfigFile = None,
    as_json: AsJson = False,
    post_only: Annotated[
        bool,
        typer.Option(
            "--post-only",
            help="Describe an app that only posts and has no commands, for a personal bot.",
        ),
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
    """Check the set-up, and explain how to fix each problem."""
    from bot.cli import doctor as command

    command.doctor(config, send_test=send_test, as_json=as_json)


@app.command()
def hook(config: ConfigFile = None) -> None:
    """Print a module that makes a training loop save on SIGTERM."""
    from bot.hook import source

    print(source(), end="")


def main() -> None:
    """Run the `gpuward` command."""
    # A run's name or log may contain characters that the terminal's encoding lacks.
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    # Collecting garbage during imports and at the exit would take a fifth of a command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    app()
