"""The Slack app that gpuward needs."""

from typing import Any
from urllib.parse import quote

import yaml

from bot.config import SlackSettings

_SCOPES = (
    "commands",
    "chat:write",
    # To find a post whose answer was lost, instead of repeating it.
    *("channels:history", "groups:history"),
    # To resolve emails and user groups in `slack.users` and `slack.admins`.
    *("users:read", "users:read.email", "usergroups:read"),
)


def manifest(settings: SlackSettings) -> dict[str, Any]:
    commands = (
        (settings.gpus_command, "Show every GPU, or one run", "[run]"),
        (settings.cancel_command, "Save a run and stop it", "run"),
    )
    return {
        "display_information": {
            "name": "gpuward",
            "description": "Watches GPU training runs, and saves a run before stopping it",
        },
        "features": {
            "bot_user": {"display_name": "gpuward", "always_online": False},
            "app_home": {"messages_tab_enabled": True, "messages_tab_read_only_enabled": False},
            "slash_commands": [
                {"command": name, "description": what, "usage_hint": hint, "should_escape": True}
                for name, what, hint in commands
            ],
        },
        "oauth_config": {"scopes": {"bot": list(_SCOPES)}},
        "settings": {"socket_mode_enabled": True, "interactivity": {"is_enabled": True}},
    }


def manifest_yaml(settings: SlackSettings) -> str:
    """One YAML document: the link and the steps are comments, so it can be pasted whole."""
    document = yaml.safe_dump(manifest(settings), sort_keys=False)
    return f"""{document}
# 1. Create the app in one click:
# https://api.slack.com/apps?new_app=1&manifest_yaml={quote(document, safe="")}
# 2. Install it to your workspace, and copy the bot token (xoxb-) to SLACK_BOT_TOKEN.
# 3. Under Basic Information, generate an app-level token with the scope connections:write,
#    and copy it (xapp-) to SLACK_APP_TOKEN.
# 4. In {settings.channel}, type: /invite @gpuward"""
