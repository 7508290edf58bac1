"""The bot's settings: one class for each section of the configuration file."""

import base64
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from yarl import URL

from bot.clock import parse_weekly_time
from bot.rules.registry import POLICY_RULES, RESTART_RULES, RULES, Rules
from bot.state.run_settings import RunSettings
from collectors.common.settings import (
    Choice,
    Duration,
    Entries,
    Items,
    Names,
    OptionalText,
    PositiveDuration,
    Secret,
    Section,
    Settings,
    Table,
    UserPath,
    load,
)
from collectors.common.units import DAY
from collectors.config import CollectorSettings, SshSettings, default_state_dir, nats_servers

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+)):(\d{1,5})")
_EMAIL = r"[^@\s]+@[^@\s]+"


def split_address(address: str) -> tuple[str, int]:
    """The host and port of `HOST:PORT` or `[IPV6]:PORT`. Raises `ValueError`."""
    found = _ADDRESS.fullmatch(address)
    if not found or not 0 < int(found[3]) < 65536:
        raise ValueError('must be a host and a port, such as "127.0.0.1:8765"')
    return found[1] or found[2], int(found[3])


def _check_address(address: str | None) -> str | None:
    if address:
        split_address(address)
    return address


def _normalise_nats_url(url: SecretStr | None) -> SecretStr | None:
    return SecretStr(nats_servers(url.get_secret_value())) if url else url


def _matching(pattern: str, should_be: str) -> AfterValidator:
    """A validator for a regular expression. `should_be` completes the error "must be …"."""

    def check(value: str | SecretStr | None) -> str | SecretStr | None:
        text = value.get_secret_value() if isinstance(value, SecretStr) else value
        if text is not None and not re.fullmatch(pattern, text):
            raise ValueError(f"must be {should_be}")
        return value

    return AfterValidator(check)


Channel = _matching(r"#?[^\s#]+", 'a channel, such as "#gpu-alerts" or "C024BE91L"')
Person = _matching(rf"[UW][A-Z0-9]+|{_EMAIL}", 'a Slack member id such as "U024BE7LH", or an email')
PersonOrGroup = _matching(rf"[UWS][A-Z0-9]+|{_EMAIL}", "Slack member ids, user-group ids or emails")
Command = _matching(r"/[a-z0-9_-]{1,31}", 'a slash and a short lower-case name, such as "/gpus"')


class ServerSettings(Section):
    """`[server]`: where the bot listens and keeps its state, and its NATS and heartbeat URLs."""

    listen: Annotated[OptionalText, AfterValidator(_check_address)] = None
    state_dir: UserPath = Field(default_factory=default_state_dir)
    token: Secret = None
    admin_token: Secret = None
    tls_cert: UserPath | None = None
    tls_key: UserPath | None = None
    nats_url: Annotated[Secret, AfterValidator(_normalise_nats_url)] = None
    nats_user: OptionalText = None
    nats_password: Secret = None
    nats_token: Secret = None
    nats_creds_file: UserPath | None = None
    nats_cert: UserPath | None = None
    nats_key: UserPath | None = None
    nats_ca_file: UserPath | None = None
    heartbeat_url: Annotated[Secret, _matching(r"https?://\S+", "an http or https address")] = None
    heartbeat_interval: PositiveDuration = 60
    gpu_metrics: bool = False

    @property
    def socket_path(self) -> Path:
        return self.state_dir / "bot.sock"


class SlackSettings(Section):
    """`[slack]`: the app's tokens, its channels, and which member owns which Unix account."""

    bot_token: Annotated[Secret, _matching(r"xox[be][.-]\S+", "the bot token, xoxb-…")] = None
    app_token: Annotated[Secret, _matching(r"xapp-\S+", "the app-level token, xapp-…")] = None
    api_url: Annotated[str, _matching(r"https?://\S+", "an http or https address")] = (
        "https://slack.com/api/"
    )
    channel: Annotated[str, Channel] = "#gpu-alerts"
    oncall_channel: Annotated[OptionalText, Channel] = None
    oncall_group: Annotated[
        OptionalText, _matching(r"S[A-Z0-9]+", 'a user-group id, such as "S0614TZR7"')
    ] = None
    oncall: Annotated[
        OptionalText, _matching(r"S[A-Z0-9]+", 'a user-group id, such as "S0614TZR7"')
    ] = None
    email_pattern: Annotated[
        OptionalText, _matching(r"[^@\s{}]*\{user\}[^@\s{}]*@[^@\s{}]+", 'such as "{user}@lab.org"')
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


PolicyRule = Literal[POLICY_RULES]  # type: ignore[valid-type]
RestartRule = Literal[RESTART_RULES]  # type: ignore[valid-type]


class CancelSettings(Section):
    """`[cancel]`: how long a save may take, and which rules cancel or restart a run."""

    save_timeout: PositiveDuration = 600
    auto: Items[PolicyRule] = ()
    grace: Duration = 600
    dry_run: bool = False
    auto_restart: Items[RestartRule] = ()
    allow_restart: bool = True


def _check_rule_name(name: str) -> str:
    if name not in RULES:
        raise ValueError(f"must name rules, out of {', '.join(RULES)}")
    return name


class AlertSettings(Section):
    """`[alerts]`: shadow mode, escalation, snoozes, storms, and notices of runs' endings."""

    shadow: bool = False
    escalate: Items[Annotated[str, AfterValidator(_check_rule_name)]] = ()
    escalate_after: PositiveDuration = 900
    escalate_min_gpus: Annotated[int, Field(ge=0)] = 0
    snooze: PositiveDuration = 3600
    storm_size: Annotated[int, Field(ge=2)] = 10
    endings: bool = True
    endings_after: Duration = 180


Severity = Literal["info", "warning", "critical"]  # from the least urgent to the most
# A name is shown in logs and metrics, so a URL that was pasted in its place must be refused.
ReceiverName = _matching(r"(?!.*://)[^\x00-\x1f]{1,64}", 'a short name, such as "pager"')


def _signing_keys(secret: SecretStr | None) -> list[bytes]:
    """Decode a webhook's secrets, of which there are several while a key is being changed."""
    words = secret.get_secret_value().split() if secret else []
    texts = [word.removeprefix("whsec_").rstrip("=") for word in words]
    try:
        keys = [base64.b64decode(text + "=" * (-len(text) % 4), validate=True) for text in texts]
    except ValueError:
        keys = [b""]
    if not all(keys):
        raise ValueError(
            "must be whsec_ and a key in base64, as from `echo whsec_$(openssl rand -base64 32)`"
        )
    return keys


def _http_url(text: str) -> URL:
    """Parse a receiver's address. Raises a `ValueError` that does not quote it."""
    with suppress(ValueError):
        # Escapes are kept as they were typed, because some services sign their URLs' queries.
        url = URL(text, encoded=text.isascii()).with_fragment(None)
        if url.scheme in ("http", "https") and url.host and url.port and not re.search(r"\s", text):
            return url
    raise ValueError('must be an http or https address, such as "http://alerts.example.com:9093"')


class ReceiverSettings(Section):
    """One `[[receivers]]` entry: a destination besides Slack, and which alerts it gets."""

    name: Annotated[str, ReceiverName]
    type: Choice[Literal["alertmanager", "webhook", "apprise"]]
    url: SecretStr
    secret: Secret = None
    rules: Names[Annotated[Choice[str], AfterValidator(_check_rule_name)]] = ()
    min_severity: Choice[Severity] = "info"
    unacknowledged_for: Duration = 0

    @property
    def http_url(self) -> URL:
        """The address of an Alertmanager or a webhook. It is a secret."""
        return _http_url(self.url.get_secret_value())

    @property
    def signing_keys(self) -> list[bytes]:
        return _signing_keys(self.secret)

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: SecretStr, info: ValidationInfo) -> SecretStr:
        text, kind = url.get_secret_value().strip(), info.data.get("type")
        if kind == "alertmanager" and "://" not in text:
            text = f"http://{text}"  # Prometheus's own settings list it as HOST:PORT
        if kind in ("alertmanager", "webhook"):
            _http_url(text)
        elif kind == "apprise" and "://" not in text:
            raise ValueError('must be one of Apprise\'s URLs, such as "ntfys://ntfy.sh/TOPIC"')
        return SecretStr(text)

    @field_validator("secret")
    @classmethod
    def _check_secret(cls, secret: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if secret and info.data.get("type", "webhook") != "webhook":
            raise ValueError("is only for a webhook; put any credentials in the url")
        _signing_keys(secret)
        return secret


def _check_names_differ(receivers: tuple[ReceiverSettings, ...]) -> tuple[ReceiverSettings, ...]:
    for name, count in Counter(each.name for each in receivers).items():
        if count > 1:
            raise ValueError(f'more than one is named "{name}"; give each a name of its own')
    return receivers


class ClaimSettings(Section):
    """`[claims]`: how long a claim on GPUs may last, and when a GPU is offered to others."""

    max_duration: PositiveDuration = 7 * DAY
    remind_before: Duration = 900
    unused_after: Duration = 3600
    free_after: Duration = 90


class FeedbackSettings(Section):
    """`[feedback]`: the question "Was this right?", and the events kept with its answers."""

    enabled: bool = True
    buffer_mib: Annotated[int, Field(ge=0)] = 32


def _check_retention(seconds: float) -> float:
    # A bare number means seconds, so `keep = 400` would delete nearly everything.
    if seconds < DAY:
        raise ValueError('must be a day or more, such as "400d"')
    return seconds


def _check_weekly_time(text: str | None) -> str | None:
    if text:
        parse_weekly_time(text)
    return text


class HistorySettings(Section):
    """`[history]`: how long ended runs and the figures of reports are kept."""

    keep: Annotated[Duration, AfterValidator(_check_retention)] = 400 * DAY


class ReportSettings(Section):
    """`[report]`: the prices of GPUs, and the time of the weekly digest."""

    prices: Table[Annotated[float, Field(ge=0, le=1e9)]] = Field(default_factory=dict)
    currency: Annotated[str, Field(max_length=8)] = "$"
    digest: Annotated[OptionalText, AfterValidator(_check_weekly_time)] = None


class Config(Settings):
    """The whole configuration."""

    server: ServerSettings = Field(default_factory=ServerSettings)
    slack: SlackSettings = SlackSettings()
    collector: CollectorSettings = Field(default_factory=CollectorSettings)
    ssh: SshSettings = SshSettings()
    runs: RunSettings = RunSettings()
    rules: Rules = Rules()
    alerts: AlertSettings = AlertSettings()
    receivers: Annotated[Entries[ReceiverSettings], AfterValidator(_check_names_differ)] = ()
    cancel: CancelSettings = CancelSettings()
    claims: ClaimSettings = ClaimSettings()
    feedback: FeedbackSettings = FeedbackSettings()
    history: HistorySettings = HistorySettings()
    report: ReportSettings = ReportSettings()


def load_config(given: Path | None = None) -> Config:
    """Load the given or default file, overridden by the environment. Raises `ConfigError`."""
    aliases = {"SLACK_BOT_TOKEN": "slack.bot_token", "SLACK_APP_TOKEN": "slack.app_token"}
    return load(Config, given, aliases)
