import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def webhook(secret="hook"):
    """A webhook on loopback. It answers with ``statuses``, then 200, while ``open`` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.open.wait()
            status = server.statuses.pop(0) if server.statuses else 200
            server.received.append((status, body))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.statuses, server.received, server.open = [], [], threading.Event()
    server.url = f"http://127.0.0.1:{server.server_port}/{secret}"
    server.open.set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.open.set()
        server.shutdown()
        server.server_close()
