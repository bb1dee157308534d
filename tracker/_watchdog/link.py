"""Lines of JSON over a socket, which never blocks whoever sends."""

import json
import socket
import threading
from typing import Any

Message = dict[str, Any]
_MOST_WAITING = 2**24


class Link:
    """Owns a socket, and the bytes that are not sent or not read as a whole line yet."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.is_open = True
        self._unsent, self._unread = bytearray(), b""
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        """A message is dropped if the other side has long stopped reading."""
        if len(self._unsent) < _MOST_WAITING:
            self._unsent += json.dumps(message).encode() + b"\n"
        self.flush()

    def flush(self) -> bool:
        """Returns whether nothing is left to send."""
        if not self._sending.acquire(blocking=False):
            return False  # whoever is sending will get to the rest
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent[: 2**16])]
        except BlockingIOError:
            return False
        except OSError:
            self._unsent.clear()
        finally:
            self._sending.release()
        return True

    def receive(self) -> list[Message]:
        """Returns the messages that have arrived. Anything else closes the link."""
        try:
            while len(self._unread) < _MOST_WAITING and (data := self.socket.recv(2**16)):
                self._unread += data
            self.is_open = False
        except BlockingIOError:
            pass
        except OSError:
            self.is_open = False
        *lines, self._unread = self._unread.split(b"\n")
        try:
            return [dict(json.loads(line)) for line in lines]
        except (ValueError, TypeError, RecursionError):
            self.is_open = False
            return []
