"""Posts alerts from a thread. The URL is a secret, so no message ever holds any of it."""

import html
import json
import queue
import threading
import time
from contextlib import suppress

from tracker.events import Alert
from tracker.plugin import mask_text, warn

_MAX_WAITING = 100
_MAX_CHARACTERS = 2000
_TIMEOUT = 5.0
_PAUSES = (0.0, 0.5, 5.0)


class Webhook:
    """Owns the queue of alerts that are not posted yet, and the thread that posts them."""

    def __init__(self, url: str, run_name: str, run_id: str) -> None:
        self._url = url
        self._run = {"run": run_name, "run_id": run_id}
        self._queue: queue.SimpleQueue[Alert | None] = queue.SimpleQueue()
        self._warned = False
        self._thread = threading.Thread(target=self._work, name="tracker-webhook", daemon=True)
        self._thread.start()

    def send(self, alert: Alert) -> None:
        if self._queue.qsize() < _MAX_WAITING:
            self._queue.put(alert)
        else:
            self._warn_once("it is too slow")

    def close(self, timeout: float) -> None:
        self._queue.put(None)
        self._thread.join(timeout)
        if self._thread.is_alive():
            self._warn_once("it did not answer in time")

    def _warn_once(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"the alerts webhook missed an alert: {reason}; all alerts are in the run's log")

    def _work(self) -> None:
        while (alert := self._queue.get()) is not None:
            if failure := self._post(self._body(alert)):
                self._warn_once(failure)

    def _body(self, alert: Alert) -> bytes:
        message = mask_text(alert.message)[:_MAX_CHARACTERS]
        # Chat services read <...> in "text" as links and mentions.
        text = html.escape(f"{self._run['run']}, step {alert.step}: {message}", quote=False)
        fields = alert.model_dump(include={"kind", "level", "step", "time"})
        discord = {"content": html.unescape(text)[:2000], "allowed_mentions": {"parse": []}}
        body = {"text": text, **discord, "message": message, **self._run, **fields}
        return json.dumps(body).encode()

    def _post(self, body: bytes) -> str:
        """Posts the body with retries. Returns why that failed, or an empty string."""
        import requests

        failure = ""
        for pause in _PAUSES:
            time.sleep(pause)
            failure = "it could not be reached"
            with suppress(OSError, ValueError):  # their messages hold the URL
                reply = requests.post(
                    self._url,
                    data=body,
                    headers={"Content-Type": "application/json"},
                    timeout=_TIMEOUT,
                    allow_redirects=False,
                    stream=True,
                )
                reply.close()
                failure = f"it answered {reply.status_code}" if reply.status_code >= 300 else ""
                if reply.status_code < 500 and reply.status_code != 429:
                    break
        return failure


def post(url: str, run_name: str, run_id: str, alert: Alert) -> None:
    """Posts one alert, and waits for that."""
    webhook = Webhook(url, run_name, run_id)
    webhook.send(alert)
    webhook.close(sum(_PAUSES) + len(_PAUSES) * _TIMEOUT)
