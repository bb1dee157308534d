"""The loop of a watchdog, and all that one does beside a rank other than 0."""

import os
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from tracker._watchdog.link import Link, Message
from tracker._watchdog.rank import Rank

_TICK_SECONDS = 0.2
_CONNECT_SECONDS = 10.0


class Watcher:
    """Owns the links, and serves them until its rank has ended the run or died."""

    def __init__(self, settings: Message, rank: Rank, trainer: Link) -> None:
        self.settings, self.rank, self._trainer = settings, rank, trainer
        self._links: set[Link] = set()
        self._selector = selectors.DefaultSelector()
        self._is_dismissed = False
        self.add(trainer)

    @property
    def is_orphan(self) -> bool:
        # A forked worker can keep the link open after the trainer has died.
        return bool(os.getppid() != self.settings["pid"])

    def run(self) -> None:
        while self._trainer.is_open and not (self._is_dismissed or self.is_orphan):
            self._serve(_TICK_SECONDS)
            self.rank.look()
            self.tick()
        self._read(self._trainer)
        self.finish()
        self.serve_until(lambda: all(map(Link.flush, self._links)), 1.0)

    def when_readable(self, connection: socket.socket, call: Callable[[], None]) -> None:
        self._selector.register(connection, selectors.EVENT_READ, call)

    def add(self, link: Link) -> None:
        self._links.add(link)
        self.when_readable(link.socket, lambda: self._read(link))

    def serve_until(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_done() and time.monotonic() < deadline:
            self._serve(0.02)

    def _serve(self, seconds: float) -> None:
        for link in self._links:
            link.flush()
        for key, _ in self._selector.select(seconds):
            with suppress(OSError):
                key.data()

    def _read(self, link: Link) -> None:
        for message in link.receive() if link in self._links else ():
            if link is not self._trainer:
                self.on_message(link, message)
            elif "collectives" in message:
                self.rank.collectives = message["collectives"]
            elif "globals" in message:
                self.rank.add_state(0, message["globals"])
            elif "event" in message:
                self.on_event(message["event"])
            else:
                self._is_dismissed = True
        if not link.is_open and link in self._links:
            self._links.remove(link)
            self._selector.unregister(link.socket)
            link.socket.close()
            self.on_closed(link)

    def inspect(self) -> Message:
        """If it can, the rank tells of its globals and its flight recorder while its stacks are read."""
        self._trainer.send({"ask": "state"})
        report = self.rank.inspect()
        if not report["condition"]:
            self.serve_until(lambda: bool(self.rank.collectives), self.settings["answer_seconds"])
        return report | {"collectives": self.rank.collectives}

    def on_event(self, event: Message) -> None:
        """The rank has an event for the log."""

    def on_message(self, link: Link, message: Message) -> None:
        """Another watchdog has sent something."""

    def on_closed(self, link: Link) -> None:
        """Another watchdog has gone."""

    def tick(self) -> None:
        """The rank has been looked at."""

    def finish(self) -> None:
        """The rank has ended the run, or died."""


class Peer(Watcher):
    """Owns the link to rank 0's watchdog."""

    def __init__(self, settings: Message, rank: Rank, trainer: Link) -> None:
        super().__init__(settings, rank, trainer)
        self._hub = Link(socket.create_connection(tuple(settings["hub"]), _CONNECT_SECONDS))
        self._hub.send({"token": settings["token"], "rank": rank.number})
        self._questions: list[str] = []
        self.add(self._hub)

    def on_event(self, event: Message) -> None:
        if event["type"] == "output":
            self.rank.keep_output(event)
        else:
            self._hub.send({"events": [event]})

    def on_message(self, link: Link, message: Message) -> None:
        self._questions.append(message["ask"])

    def tick(self) -> None:
        while self._questions:
            if self._questions.pop(0) == "state":
                self._hub.send({"answer": self.inspect()})
            else:
                self._read(self._trainer)
                self._hub.send({"events": self.rank.take_output(), "answer": {}})

    def finish(self) -> None:
        self._hub.send({"events": self.rank.take_output()})
