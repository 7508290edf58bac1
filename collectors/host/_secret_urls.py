"""Masks the secret parts of URLs: the login before the host, and the path of a webhook."""

import re

from collectors.host._secret_shapes import MASK, is_random

# `urllib.parse` ends the login at the first `/`, `?` or `#`, but people leave those unescaped in
# passwords. So this takes all up to a space, a double quote or the next URL.
_URL = re.compile(r"""://((?:[^\s":]|:(?!//))++)""")
_USER_AND_COLON = re.compile(r"([^/:\[]*+):")
_PORT = re.compile(r"[0-9]{1,5}(?:[/?#,;']|$)")
_BEFORE_DOMAIN = re.compile(r"@(?=(?:[\w-]++\.)++[\w-]++(?::[0-9]++)?(?:[/?#,;')]|$))")
_BEFORE_HOST = re.compile(r"@(?!sha256:)")
_USER_ALONE = re.compile(r"[^/?#]+(?=@)")
# Over HTTP, a user without a password is a token. In `ssh://git@host` it is only an account.
_HTTP = ("http", "https", "ws", "wss", "nats")
_DATABASE = re.compile(r"(sql|postgres|redis|mongodb|amqp)[\w+]*\Z")  # its path holds no `@`
_PLACEHOLDER_PASSWORDS = ("", "x", "x-oauth-basic")  # these are sent when the user is the token
# A proxy or a database is often given without a scheme, as `user:password@host:port`.
_LOGIN_WITHOUT_SCHEME = re.compile(
    r"""(?<![^\s="'])([\w.-]++:)[^\s/@=]{1,100}+(?=@(?!sha256:)[\w.-]++:[0-9]{2,5}\b)"""
)
_WEBHOOK = re.compile(
    r"(hooks\.slack(?:-gov)?\.com/(?:services|workflows|triggers|actions|commands)/"
    r"|discord(?:app)?\.com/api/(?:v[0-9]{1,2}/)?webhooks/|\.office\.com/webhook(?:b2)?/"
    r"|hooks\.zapier\.com/hooks/|/open-apis/bot/v2/hook/|hc-ping\.com/|ifttt\.com/trigger/"
    r"|/(?:web)?hooks?/(?=[A-Za-z0-9]{24}))"
    r"""[^\s"'<>,;)\]]++"""
)


def mask_urls(text: str) -> str:
    """Mask logins and webhooks' paths. A query's parameters are masked by name, like any other."""
    text = _LOGIN_WITHOUT_SCHEME.sub(rf"\1{MASK}", text)
    return _WEBHOOK.sub(rf"\1{MASK}", _URL.sub(_mask_login, text))


def _mask_login(url: re.Match[str]) -> str:
    rest = url[1]
    if "@" not in rest:
        return url[0]
    scheme = url.string[max(url.start() - 24, 0) : url.start()].lower()
    is_http, is_database = scheme.endswith(_HTTP), bool(_DATABASE.search(scheme))
    if (login := _USER_AND_COLON.match(rest)) and (end := _password_end(rest, login, is_database)):
        user, password = login[1], rest[login.end() : end]
        if password in _PLACEHOLDER_PASSWORDS or is_random(user):
            user = MASK
        return f"://{user}:{MASK}{rest[end:]}"
    if (alone := _USER_ALONE.match(rest)) and (is_http or is_random(alone[0])):
        return f"://{MASK}{rest[alone.end() :]}"
    return url[0]


def _password_end(rest: str, login: re.Match[str], is_database: bool) -> int | None:
    """Return where the password ends, or None if the colon starts a port or an image's tag."""
    before_domain = _BEFORE_DOMAIN.search(rest, login.end())
    if _PORT.match(rest, login.end()):
        # In `host:8080/repo@main` the digits are a port, and in `ana:12/ab@db.org` they are not.
        is_host = "." in login[1] or "@" in login[1] or login[1] == "localhost"
        if is_host or not (before_domain or is_database):
            return None
    if before_domain:
        return before_domain.start()
    return max((at.start() for at in _BEFORE_HOST.finditer(rest, login.end())), default=None)
