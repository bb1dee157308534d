"""An HTTP proxy on loopback that injects faults between a client and a real server.

::

    with FaultProxy(mlflow_uri, chances={"drop": 0.1, 429: 0.1, 503: 0.1}, seed=1) as proxy:
        ...  # talk to proxy.uri
        proxy.always = "down"

==========  =====================================================================
``delay``   the request is passed on after ``delay`` seconds
``drop``    the server carries the request out, and its reply is lost
``hang``    no answer until the proxy is closed; the server sees nothing
``down``    the connection is closed at once; the server sees nothing
a status    such as 429 or 503: answered by the proxy; the server sees nothing
a pair      a status and a body, answered in the same way
==========  =====================================================================
"""

import collections
import contextlib
import http.client
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

_HOP_BY_HOP = ("connection", "content-length", "expect", "host", "transfer-encoding")


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


class FaultProxy:
    """A request's fault is ``always``, else what ``rule(request)`` returns, else drawn by chance.

    All of these may be changed while it runs. ``counts`` has the number of requests by fault,
    under None for those that had none.
    """

    def __init__(self, upstream, *, always=None, rule=None, chances=None, delay=0.5, seed=0):
        self.always = always
        self.rule = rule
        self.chances = dict(chances or {})
        self.delay = delay
        self.counts = collections.Counter()
        self._upstream = urlsplit(upstream).netloc
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.uri = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _choose(self, request):
        with self._lock:
            fault = self.always or (self.rule(request) if self.rule else None)
            if fault is None:
                weights = [*self.chances.values(), 1 - sum(self.chances.values())]
                (fault,) = self._random.choices([*self.chances, None], weights)
            self.counts[fault] += 1
            return fault

    def answer(self, request):
        """The status, headers and body to reply with, or None to hang up."""
        fault = self._choose(request)
        if isinstance(fault, tuple):
            return fault[0], [], fault[1]
        if isinstance(fault, int):
            if fault == 400:  # as MLflow words a refusal
                refusal = {"error_code": "INVALID_PARAMETER_VALUE", "message": "injected refusal"}
                return fault, [], json.dumps(refusal).encode()
            return fault, [], b"injected fault"
        if fault in ("delay", "hang"):
            self._closed.wait(self.delay if fault == "delay" else None)
        if fault in ("down", "hang"):
            return None
        with contextlib.closing(http.client.HTTPConnection(self._upstream, timeout=120)) as server:
            headers = dict(_end_to_end(request.headers.items()))
            if headers.get("Authorization", "").startswith("AWS4"):  # which signs the host's name
                headers["Host"] = request.headers["Host"]
            server.request(request.method, request.path, request.body, headers)
            reply = server.getresponse()
            answer = reply.status, _end_to_end(reply.getheaders()), reply.read()
            if request.method == "HEAD":
                answer[1].append(("Content-Length", reply.getheader("Content-Length", "0")))
        return None if fault == "drop" else answer


def _end_to_end(headers):
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP]


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        with contextlib.suppress(OSError):  # clients time out and get killed
            if self.headers.get("Expect") == "100-continue":
                self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            length = int(self.headers.get("Content-Length", 0))
            request = Request(self.command, self.path, dict(self.headers), self.rfile.read(length))
            if len(request.body) < length or not (answer := self.server.proxy.answer(request)):
                return
            status, headers, body = answer
            self.send_response_only(status)
            own_length = [] if self.command == "HEAD" else [("Content-Length", str(len(body)))]
            for header in [*headers, *own_length]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def log_message(self, *_):
        pass
