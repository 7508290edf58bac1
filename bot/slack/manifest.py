"""The Slack app that gpuward needs."""

from typing import Any
from urllib.parse import quote

import yaml

from bot.config import SlackSettings

_POSTING_SCOPES = (
    "chat:write",
    # To find a post whose answer was lost, instead of repeating it.
    *("channels:history", "groups:history", "im:history"),
    # For charts, direct messages, and `gpuward doctor`'s check of the channel.
    *("files:write", "im:write", "channels:read", "groups:read"),
    # To resolve emails in `slack.users`.
    *("users:read", "users:read.email"),
)
_COMMAND_SCOPES = ("commands", "usergroups:read")


def manifest(settings: SlackSettings, *, post_only: bool = False) -> dict[str, Any]:
    """Slack gives a command's name to the latest app that asks, so personal apps ask for none."""
    app: dict[str, Any] = {
        "display_information": {
            "name": "gpuward",
            "description": "Watches GPU training runs, and saves a run before stopping it",
        },
        "features": {
            "bot_user": {"display_name": "gpuward", "always_online": False},
            "app_home": {"messages_tab_enabled": True, "messages_tab_read_only_enabled": False},
        },
        "oauth_config": {"scopes": {"bot": list(_POSTING_SCOPES)}},
    }
    if post_only:
        return app
    commands = (
        (settings.gpus_command, "Show every GPU, or one run", "[run]"),
        (settings.cancel_command, "Save a run and stop it", "run"),
    )
    app["features"]["slash_commands"] = [
        {"command": name, "description": what, "usage_hint": hint, "should_escape": True}
        for name, what, hint in commands
    ]
    app["oauth_config"]["scopes"]["bot"] += _COMMAND_SCOPES
    app["settings"] = {"socket_mode_enabled": True, "interactivity": {"is_enabled": True}}
    return app


def manifest_yaml(settings: SlackSettings, *, post_only: bool = False) -> str:
    """One YAML document: the link and the steps are comments, so it can be pasted whole."""
    document = yaml.safe_dump(manifest(settings, post_only=post_only), sort_keys=False)
    link = f"https://api.slack.com/apps?new_app=1&manifest_yaml={quote(document, safe='')}"
    app_token = (
        "Under Basic Information, generate an app-level token with the scope connections:write,\n"
        "#    and copy it (xapp-) to SLACK_APP_TOKEN."
    )
    steps = [
        f"Create the app in one click:\n# {link}",
        "Install it to your workspace, and copy the bot token (xoxb-) to SLACK_BOT_TOKEN.",
        *([] if post_only else [app_token]),
        f"In {settings.channel}, type: /invite @gpuward",
    ]
    return "\n".join([document, *(f"# {n}. {step}" for n, step in enumerate(steps, start=1))])
