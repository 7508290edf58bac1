"""The bot's settings."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from bot.rules.registry import Rules
from bot.state.site import Site
from collectors.config import CollectorSettings, SshSettings, default_state_dir, nats_servers
from collectors.settings import (
    Duration,
    Items,
    OptionalText,
    PositiveDuration,
    Secret,
    Section,
    Settings,
    Table,
    UserPath,
    load,
)

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+)):(\d{1,5})")
_EMAIL = r"[^@\s]+@[^@\s]+"


def split_address(address: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address)
    if not found or not 0 < int(found[3]) < 65536:
        raise ValueError('must be a host and a port, such as "127.0.0.1:8765"')
    return found[1] or found[2], int(found[3])


def _address(address: str | None) -> str | None:
    return address and split_address(address) and address


def _nats_address(url: SecretStr | None) -> SecretStr | None:
    return url and SecretStr(nats_servers(url.get_secret_value()))


def _shaped(pattern: str, should_be: str) -> AfterValidator:
    def check(value: str | SecretStr | None) -> str | SecretStr | None:
        text = value.get_secret_value() if isinstance(value, SecretStr) else value
        if text is not None and not re.fullmatch(pattern, text):
            raise ValueError(f"must be {should_be}")
        return value

    return AfterValidator(check)


Channel = _shaped(r"#?[^\s#]+", 'a channel, such as "#gpu-alerts" or "C024BE91L"')
Person = _shaped(rf"[UW][A-Z0-9]+|{_EMAIL}", 'a Slack member id such as "U024BE7LH", or an email')
PersonOrGroup = _shaped(rf"[UWS][A-Z0-9]+|{_EMAIL}", "Slack member ids, user-group ids or emails")
Command = _shaped(r"/[a-z0-9_-]{1,31}", 'a slash and a short lower-case name, such as "/gpus"')


class ServerSettings(Section):
    listen: Annotated[OptionalText, AfterValidator(_address)] = None
    state_dir: UserPath = Field(default_factory=default_state_dir)
    token: Secret = None
    admin_token: Secret = None
    tls_cert: UserPath | None = None
    tls_key: UserPath | None = None
    nats_url: Annotated[Secret, AfterValidator(_nats_address)] = None
    nats_user: OptionalText = None
    nats_password: Secret = None
    nats_token: Secret = None
    nats_creds_file: UserPath | None = None
    nats_cert: UserPath | None = None
    nats_key: UserPath | None = None
    nats_ca_file: UserPath | None = None
    heartbeat_url: Annotated[Secret, _shaped(r"https?://\S+", "an http or https address")] = None
    heartbeat_interval: PositiveDuration = 60

    @property
    def socket_path(self) -> Path:
        return self.state_dir / "bot.sock"


class SlackSettings(Section):
    bot_token: Annotated[Secret, _shaped(r"xox[be][.-]\S+", "the bot token, xoxb-…")] = None
    app_token: Annotated[Secret, _shaped(r"xapp-\S+", "the app-level token, xapp-…")] = None
    api_url: Annotated[str, _shaped(r"https?://\S+", "an http or https address")] = (
        "https://slack.com/api/"
    )
    channel: Annotated[str, Channel] = "#gpu-alerts"
    oncall_channel: Annotated[OptionalText, Channel] = None
    oncall_group: Annotated[
        OptionalText, _shaped(r"S[A-Z0-9]+", 'a user-group id, such as "S0614TZR7"')
    ] = None
    email_pattern: Annotated[
        OptionalText, _shaped(r"[^@\s{}]*\{user\}[^@\s{}]*@[^@\s{}]+", 'such as "{user}@lab.org"')
    ] = None
    admins: Items[Annotated[str, PersonOrGroup]] = ()
    users: Table[Annotated[str, Person]] = Field(default_factory=dict)
    gpus_command: Annotated[str, Command] = "/gpus"
    cancel_command: Annotated[str, Command] = "/cancel"

    @model_validator(mode="after")
    def _needs_bot_token(self) -> Self:
        if self.app_token and not self.bot_token:
            raise ValueError("app_token is set without bot_token; set both, or neither")
        return self

    @model_validator(mode="after")
    def _commands_differ(self) -> Self:
        if self.gpus_command == self.cancel_command:
            raise ValueError("gpus_command and cancel_command are the same; rename one")
        return self


PolicyRule = Literal[
    "stall", "slow", "failed", "nan_loss", "speed_gate", "idle", "disk_low", "time_limit"
]


class CancelSettings(Section):
    save_timeout: PositiveDuration = 600
    auto: Items[PolicyRule] = ()
    grace: Duration = 600
    dry_run: bool = False


def _rule(name: str) -> str:
    if name not in Rules.model_fields:
        raise ValueError(f"must name rules, out of {', '.join(Rules.model_fields)}")
    return name


class AlertSettings(Section):
    shadow: bool = False
    escalate: Items[Annotated[str, AfterValidator(_rule)]] = ()
    escalate_after: PositiveDuration = 900
    escalate_min_gpus: Annotated[int, Field(ge=0)] = 0
    snooze: PositiveDuration = 3600
    storm_size: Annotated[int, Field(ge=2)] = 10
    endings: bool = True
    endings_after: Duration = 600


class Config(Settings):
    server: ServerSettings = Field(default_factory=ServerSettings)
    slack: SlackSettings = SlackSettings()
    collector: CollectorSettings = Field(default_factory=CollectorSettings)
    ssh: SshSettings = SshSettings()
    runs: Site = Site()
    rules: Rules = Rules()
    alerts: AlertSettings = AlertSettings()
    cancel: CancelSettings = CancelSettings()


def load_config(given: Path | None = None) -> Config:
    """Raises `ConfigError`."""
    aliases = {"SLACK_BOT_TOKEN": "slack.bot_token", "SLACK_APP_TOKEN": "slack.app_token"}
    return load(Config, given, aliases)
