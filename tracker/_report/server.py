"""The server of ``tracker ui``: where it listens, and who may ask it."""

import errno
import ipaddress
import re
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import uvicorn
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from tracker._report.folder import Folder
from tracker._report.routes import application
from tracker.errors import TrackerError, UsageError

#: Checking the Host header stops DNS rebinding. Any port passes, since SSH may forward from another.
_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_READ_AHEAD_SECONDS = 5
_HEADERS = [
    ("Cache-Control", "no-store"),
    ("Content-Security-Policy", "frame-ancestors 'none'"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("Referrer-Policy", "no-referrer"),
    ("X-Content-Type-Options", "nosniff"),
]


class Server:
    """Owns the token, which every request must have in its address.

    It sets no cookie, because a browser sends a host's cookies to all its ports, and so to the
    servers of the machine's other users.
    """

    def __init__(self, folder: Folder, listener: socket.socket) -> None:
        self._listener = listener
        self._application = application(folder)
        self.token = secrets.token_hex(24)
        host, self.port = listener.getsockname()[:2]
        address = ipaddress.ip_address(host)
        self._is_local = address.is_loopback
        host = f"[{host}]" if address.version == 6 else host
        host = socket.gethostname() if address.is_unspecified else host
        self.url = f"http://{host}:{self.port}/?token={self.token}"
        config = uvicorn.Config(
            self._admit,
            interface="asgi3",
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # it would show the token
            headers=_HEADERS,
            timeout_graceful_shutdown=2,
        )
        self._uvicorn = uvicorn.Server(config)

    def serve(self) -> None:
        """Returns after ``stop``. On the main thread, Ctrl-C and SIGTERM end it too."""
        self._uvicorn.run([self._listener])

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        token = request.query_params.get("token", "")
        if self._is_local and not _LOOPBACK.fullmatch(request.headers.get("Host", "")):
            refusal = "open this page as localhost or 127.0.0.1"
        elif not secrets.compare_digest(token.encode(), self.token.encode()):
            refusal = "open the address that tracker ui printed, with its token"
        else:
            return await self._application(scope, receive, send)
        return await PlainTextResponse(refusal, 403)(scope, receive, send)


@contextmanager
def open_server(
    path: Path, port: int | None = None, host: str = "127.0.0.1", *, default_port: int = 6007
) -> Iterator[Server]:
    """Without a ``port``, it listens on the default one, or on any free port if that is taken."""
    folder = Folder(path)
    with _listen(host, default_port if port is None else port, or_any=port is None) as listener:
        # The first look at thousands of runs takes seconds, and the page should not open on that.
        (reader := threading.Thread(target=_read_ahead, args=(folder,), daemon=True)).start()
        reader.join(_READ_AHEAD_SECONDS)
        yield Server(folder, listener)


def _read_ahead(folder: Folder) -> None:
    with suppress(TrackerError, OSError):  # the page will ask again, and show the error
        folder.overview()


def _listen(host: str, port: int, *, or_any: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]") or "127.0.0.1", port), family=family)
    except OSError as error:
        if or_any and error.errno == errno.EADDRINUSE:
            return _listen(host, 0, or_any=False)
        advice = "give --host an address of this machine"
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            advice = "choose another with --port, or --port 0 for any that is free"
        raise UsageError(
            f"cannot listen on {host}, port {port}: {error.strerror}; {advice}"
        ) from None
    # Connections inherit this. Without it, each small answer would wait 40 ms for its headers' receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
