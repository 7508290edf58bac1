"""Error responses of the HTTP API."""

from aiohttp import web


class RequestError(Exception):
    """A handler rejects a request with an HTTP status. The message gives the cause and the fix."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


def error(status: int, text: str) -> web.Response:
    """Build a JSON error response. A 429 also asks the client to retry after one second."""
    headers = {"Retry-After": "1"} if status == 429 else None
    return web.json_response({"error": text}, status=status, headers=headers)
