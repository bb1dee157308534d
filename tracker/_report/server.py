"""The server of ``tracker ui``: the page and four read-only routes, on loopback."""

import errno
import gzip
import re
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl

from tracker._report.document import document
from tracker._report.folder import Folder, NotFound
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
_JSON = "application/json"


class Server(ThreadingTCPServer):
    """Owns the listening socket, the page and the folder of runs."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, folder: Folder, port: int) -> None:
        self.folder = folder
        self.page = document(folder.root.name or "runs")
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
            kind, body = self._answer(route, dict(parse_qsl(query)))
        except NotFound as error:
            self._refuse(HTTPStatus.NOT_FOUND, str(error))
        except UsageError as error:
            self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        except (TrackerError, OSError) as error:
            self._refuse(HTTPStatus.UNPROCESSABLE_ENTITY, str(error))
        else:
            self._send(HTTPStatus.OK, kind, body)

    def _answer(self, route: str, query: dict[str, str]) -> tuple[str, bytes]:
        folder, run = self.server.folder, query.get("run", "")
        match route:
            case "/":
                return "text/html; charset=utf-8", self.server.page
            case "/api/runs":
                return _JSON, to_json(folder.overview())
            case "/api/run":
                return _JSON, to_json(folder.details(run))
            case "/api/curve":
                return _JSON, to_json(folder.curve(run, query.get("id", ""), _window(query)))
            case "/api/image":
                return folder.image(run, query.get("path", ""))
        raise NotFound("there is no such page")

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send(status, "text/plain; charset=utf-8", line(message, 600).encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        headers = _HEADERS | {"Content-Type": kind}
        if kind == _JSON and "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)  # for those who watch over SSH
            headers["Content-Encoding"] = "gzip"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, because the page's polling would fill the terminal."""


def _window(query: dict[str, str]) -> tuple[int, int] | None:
    if "from" not in query and "to" not in query:
        return None
    try:
        return int(query["from"]), int(query["to"])
    except (KeyError, ValueError):
        raise UsageError("give both from and to, as whole steps") from None
