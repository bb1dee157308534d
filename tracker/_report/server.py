"""The server of ``tracker ui``: the page and its read-only routes, on loopback."""

import errno
import gzip
import re
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qs

from pydantic import TypeAdapter, ValidationError

from tracker._report.document import document
from tracker._report.folder import Folder, NotFound
from tracker._report.parts import JSON
from tracker._report.plain import line, to_json
from tracker.errors import TrackerError, UsageError

#: Checking the Host header stops DNS rebinding. Any port passes, since SSH may forward from another.
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_HTML = "text/html; charset=utf-8"
_CURVE_SETS = TypeAdapter(list[list[tuple[str, str]]])
_RANGE = re.compile(r"bytes=([0-9]{1,18})-([0-9]{0,18})")


class Server(ThreadingTCPServer):
    """Owns the listening socket, the page and the folder of runs."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, folder: Folder, port: int) -> None:
        self.folder = folder
        self.page = document(folder.title)
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/"


def open_server(path: Path, port: int | None = None, *, default_port: int = 6007) -> Server:
    """Without a ``port``, it listens on the default one, or on any free port if that is taken."""
    folder = Folder(path)
    try:
        return Server(folder, default_port if port is None else port)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return Server(folder, 0)
        raise UsageError(
            f"cannot listen on port {port or default_port}: {error.strerror}; "
            "choose another with --port, or --port 0 for any that is free"
        ) from None


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True  # the tab was closed

    def do_GET(self) -> None:
        hosts = self.headers.get_all("Host", [])
        if len(hosts) != 1 or not _OWN_HOST.fullmatch(hosts[0].strip()):
            self._refuse(HTTPStatus.FORBIDDEN, "open this page as localhost or 127.0.0.1")
            return
        route, _, query = self.path.partition("?")
        try:
            kind, body = self._answer(route, parse_qs(query))
        except NotFound as error:
            self._refuse(HTTPStatus.NOT_FOUND, str(error))
        except UsageError as error:
            self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        except (TrackerError, OSError) as error:
            self._refuse(HTTPStatus.UNPROCESSABLE_ENTITY, str(error))
        else:
            self._send(HTTPStatus.OK, kind, body)

    def _answer(self, route: str, query: dict[str, list[str]]) -> tuple[str, bytes]:
        folder, runs, metrics = self.server.folder, query.get("run", []), query.get("metric", [])
        one = {name: values[0] for name, values in query.items()}
        match route:
            case "/":
                return _HTML, self.server.page
            case "/api/runs":
                overview = folder.overview(metrics)
                return JSON, to_json(None if overview["version"] == one.get("known") else overview)
            case "/api/details":
                return JSON, to_json([_attempt(folder.details, run) for run in runs])
            case "/api/extras":
                return JSON, to_json([_attempt(folder.extras, run) for run in runs])
            case "/api/curves":
                window = _window(one)
                return JSON, to_json([_attempt(folder.curves, each, window) for each in _sets(one)])
            case "/api/attachment":
                return folder.attachment(one.get("run", ""), one.get("id", ""))
            case "/api/report":
                return _HTML, folder.report(one.get("view", ""), runs, metrics)
        raise NotFound("there is no such page")

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send(status, "text/plain; charset=utf-8", line(message, 600).encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        headers = _HEADERS | {"Content-Type": kind}
        if kind == JSON and "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)  # for those who watch over SSH
            headers["Content-Encoding"] = "gzip"
        elif kind.startswith(("audio/", "video/")):  # a player needs ranges to seek
            headers["Accept-Ranges"] = "bytes"
            if asked := _RANGE.fullmatch(self.headers.get("Range", "")):
                first, last = int(asked[1]), min(int(asked[2] or len(body)), len(body) - 1)
                if first <= last:
                    headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
                    status, body = HTTPStatus.PARTIAL_CONTENT, body[first : last + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, because the page's polling would fill the terminal."""


def _attempt(read: Callable[..., object], *arguments: object) -> dict[str, object]:
    """A request asks for many things at once, and one that fails must not take the rest with it."""
    try:
        return {"value": read(*arguments)}
    except (NotFound, TrackerError, OSError) as error:
        return {"error": line(str(error), 600)}


def _sets(query: dict[str, str]) -> list[list[tuple[str, str]]]:
    try:
        return _CURVE_SETS.validate_json(query.get("sets", ""))
    except ValidationError:
        raise UsageError("give sets as JSON lists of pairs, each a run and a curve's id") from None


def _window(query: dict[str, str]) -> tuple[int, int] | None:
    if "from" not in query and "to" not in query:
        return None
    try:
        return int(query["from"]), int(query["to"])
    except (KeyError, ValueError):
        raise UsageError("give both from and to, as whole steps") from None
