"""How a request is refused."""

from aiohttp import web


class RequestError(Exception):
    """The text says what was wrong and how to mend it."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


def error(status: int, text: str) -> web.Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return web.json_response({"error": text}, status=status, headers=headers)
