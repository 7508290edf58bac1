"""How a request is refused."""

from aiohttp import web


class RequestError(Exception):
    """The text says what was wrong and how to mend it."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


def error(status: int, text: str) -> web.Response:
    return web.json_response({"error": text}, status=status)
