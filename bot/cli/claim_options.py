"""Declares the commands about claims, and their options. A docstring is a command's help text."""

from typing import Annotated

import typer

from bot.cli.options import AsJson, BotUrl, ConfigFile

User = Annotated[
    str | None,
    typer.Option(
        "--user",
        metavar="ACCOUNT",
        help="The Unix account to act for. Default: yours, also under sudo.",
    ),
]


def claim(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="GPUS DURATION [NOTE]",
            help="As in `gpu1 0-3 8h`, or `2 8h` or `2 a100 8h` for any two on one node.",
        ),
    ],
    user: User = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
    url: BotUrl = None,
) -> None:
    """Tell others that you will use some GPUs. Needs a running bot.

    It prints CUDA_VISIBLE_DEVICES for them, in a form that a shell can eval.
    """
    from bot.cli import claims as command

    command.claim(" ".join(words), user, config, url, as_json=as_json)


def release(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NODE [GPUS]]", help="Which GPUs. Default: all that you claimed."),
    ] = None,
    user: User = None,
    force: Annotated[
        bool, typer.Option("--force", help="Release the named GPUs, whoever claimed them.")
    ] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
    url: BotUrl = None,
) -> None:
    """End your claims. Needs a running bot."""
    from bot.cli import claims as command

    command.release(" ".join(words or ()), user, config, url, force=force, as_json=as_json)


def claims(config: ConfigFile = None, as_json: AsJson = False, url: BotUrl = None) -> None:
    """List who has claimed which GPUs. Needs a running bot."""
    from bot.cli import claims as command

    command.claims(config, url, as_json=as_json)
