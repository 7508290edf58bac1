"""Builds the manifest from which an operator creates gpuward's Slack app."""

from typing import Any
from urllib.parse import quote

import yaml

from bot.config import SlackSettings

_POSTING_SCOPES = (
    "chat:write",
    # To find a post whose response was lost, instead of posting it again.
    "channels:history",
    "groups:history",
    "im:history",
    # For charts, direct messages, and `gpuward doctor`'s check of the channel.
    "files:write",
    "im:write",
    "channels:read",
    "groups:read",
    # To resolve emails in `slack.users`.
    "users:read",
    "users:read.email",
)
# `usergroups:read` lists the members of `slack.oncall` and of the groups in `slack.admins`.
_COMMAND_SCOPES = ("commands", "usergroups:read")


def manifest(settings: SlackSettings, *, post_only: bool = False) -> dict[str, Any]:
    """Return the app's manifest. With `post_only`, the app has no commands and no Home tab.

    A personal app should be post-only. Slack gives a slash command to the app that registered it
    last, so a personal app would take the commands away from the shared bot.
    """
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
        {"command": name, "description": description, "usage_hint": hint, "should_escape": True}
        for name, description, hint in commands
    ]
    app["oauth_config"]["scopes"]["bot"] += _COMMAND_SCOPES
    app["features"]["app_home"]["home_tab_enabled"] = True
    app["settings"] = {
        "socket_mode_enabled": True,
        "interactivity": {"is_enabled": True},
        "event_subscriptions": {"bot_events": ["app_home_opened"]},
    }
    return app


def manifest_yaml(settings: SlackSettings, *, post_only: bool = False) -> str:
    """Return the manifest as YAML, followed by the set-up steps.

    The steps are YAML comments, so the whole text can be pasted into Slack.
    """
    document = yaml.safe_dump(manifest(settings, post_only=post_only), sort_keys=False)
    link = f"https://api.slack.com/apps?new_app=1&manifest_yaml={quote(document, safe='')}"
    steps = [
        f"Create the app in one click:\n# {link}",
        "Install it to your workspace, and copy the bot token (xoxb-) to SLACK_BOT_TOKEN.",
    ]
    if not post_only:
        steps.append(
            "Under Basic Information, generate an app-level token with the scope "
            "connections:write,\n#    and copy it (xapp-) to SLACK_APP_TOKEN."
        )
    steps.append(f"In {settings.channel}, type: /invite @gpuward")
    comments = [f"# {number}. {step}" for number, step in enumerate(steps, start=1)]
    return "\n".join([document, *comments])
