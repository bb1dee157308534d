"""Rank 0's watchdog. It asks the others only when its own rank has stood still."""

import hmac
import json
import math
import os
import pickle
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tracker._watchdog import position
from tracker._watchdog.link import Link, Message
from tracker._watchdog.rank import Rank
from tracker._watchdog.watcher import Watcher

#: A wait is a hang once it is this many times the longest so far.
_FACTOR = 10
#: Outside routine steps nothing tells how long a wait may be, so a job is given at least this long.
_PATIENT_SECONDS = 3600.0
_ANSWER_SECONDS, _LAST_LINES_SECONDS = 15.0, 2.0
#: This many looks at the stacks fit into the timeout, to tell slow work from none.
_LOOKS = 60


class Hub(Watcher):
    """Owns the links to the other watchdogs, and what has been done about the present wait."""

    def __init__(self, settings: Message, rank: Rank, trainer: Link) -> None:
        super().__init__(settings, rank, trainer)
        self._peers: dict[Link, int] = {}
        self._gone: set[int] = set()
        self._answers: dict[int, Message] = {}
        self._moves, self._is_named, self._next_look, self._changed_at = -1, False, 0.0, 0.0
        if settings["listener"] is not None:
            with suppress(ValueError, OSError):
                most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            listener = socket.socket(fileno=settings["listener"])
            self.when_readable(listener, lambda: self.add(Link(listener.accept()[0])))

    def on_message(self, link: Link, message: Message) -> None:
        if link in self._peers:
            self._write(*message.get("events", ()))
            if "answer" in message:
                self._answers[self._peers[link]] = message["answer"]
        elif hmac.compare_digest(ascii(message.get("token")), ascii(self.settings["token"])):
            self._peers[link] = message["rank"]
        else:
            link.is_open = False

    def on_closed(self, link: Link) -> None:
        if link in self._peers:
            self._gone.add(self._peers.pop(link))

    def finish(self) -> None:
        def all_have_come() -> bool:
            return len(self._peers) + len(self._gone) >= int(self.settings["expected"])

        self.serve_until(all_have_come, _LAST_LINES_SECONDS)
        self._ask("last lines", lambda: None, _LAST_LINES_SECONDS)

    def _ask(self, question: str, meanwhile: Callable[[], object], seconds: float) -> None:
        self._answers = {}
        for link in self._peers:
            link.send({"ask": question})
        meanwhile()
        self.serve_until(lambda: self._answers.keys() >= {*self._peers.values()}, seconds)

    def tick(self) -> None:
        rank, settings = self.rank, self.settings
        if rank.moves != self._moves:
            self._moves, self._is_named = rank.moves, False
            self._next_look = self._changed_at = 0.0
        if settings["interactive"] and rank.place in (position.NO_LOOPS, position.BETWEEN_PASSES):
            return  # the person at the prompt may take their time
        longest = max(rank.longest.values(), default=0.0)
        to_name = max(settings["stall_seconds"] or math.inf, _FACTOR * longest)
        to_name = math.inf if self._is_named else to_name
        timeout = settings["hang_timeout"] or math.inf
        if rank.still >= max(self._next_look, min(to_name, timeout / 4)):
            self._look(to_name, timeout)

    def _look(self, to_name: float, timeout: float) -> None:
        from tracker._watchdog import diagnosis

        rank, ranks = self.rank, self._inspect_all()
        if rank.moves != self._moves:
            return
        self._next_look = rank.still + max(0.5, min(timeout, to_name) / _LOOKS)
        if any(map(diagnosis.is_debugged, ranks)) or any(each["has_changed"] for each in ranks):
            self._changed_at = rank.still
        if any(map(diagnosis.is_debugged, ranks)):
            return
        still = min(each["still"] for each in ranks)
        is_known = len(ranks) > self.settings["expected"]
        if any(map(diagnosis.is_unresponsive, ranks)):
            limit = timeout
        elif rank.still - self._changed_at < timeout / 2:
            limit = math.inf  # it is slow, but it gets somewhere
        elif is_known and diagnosis.is_at_routine_work(ranks):
            limit = max(timeout, _FACTOR * rank.longest[rank.place])
        else:
            limit = max(timeout, _PATIENT_SECONDS, _FACTOR * rank.longest[rank.place])
        if still < min(to_name, limit):
            return
        found = diagnosis.suspects(ranks)
        text = f"no rank has moved for {still:.0f} s: {diagnosis.summary(ranks, found)}"
        if not self._is_named:
            self._is_named = True
            self._record(ranks, found, still, text, is_fatal=still >= limit)
        if still >= limit:
            from tracker._shared.job import note

            first = (found or ranks)[0]
            note("hang", rank=first["rank"], host=first["host"], message=text)
            self._next_look = math.inf

    def _inspect_all(self) -> list[Message]:
        from tracker._watchdog.diagnosis import GONE, SILENT

        own: list[Message] = []
        self._ask("state", lambda: own.append(self.inspect()), _ANSWER_SECONDS)
        absent = dict.fromkeys({*self._peers.values()} - self._answers.keys(), SILENT)
        # Where the ranks did not open the run together, one may have finished its work.
        absent |= dict.fromkeys(self._gone if self.settings["expected"] else (), GONE)
        blank = own[0] | {"host": "", "pid": 0, "place": "", "stacks": [], "collectives": []}
        blanks = [blank | {"rank": number, "condition": why} for number, why in absent.items()]
        return sorted([*own, *self._answers.values(), *blanks], key=lambda each: each["rank"])

    def _record(
        self, ranks: list[Message], found: list[Message], still: float, text: str, *, is_fatal: bool
    ) -> None:
        from tracker._shared.text import printable
        from tracker.events import Alert, Hang

        self._ask("last lines", lambda: None, _LAST_LINES_SECONDS)
        stamps = {"step": ranks[0]["step"], "time": time.time()}
        numbers = [each["rank"] for each in found]
        hang = Hang.model_validate({"seconds": still, "suspects": numbers, "ranks": ranks} | stamps)
        alert = Alert(
            kind="stall",
            message=f"the job {'hangs' if is_fatal else 'may hang'}, since {text}",
            level="error" if is_fatal else "warning",
            rank=numbers[0] if numbers and len(ranks) > 1 else None,
            **stamps,
        )
        self._write(hang.model_dump(), alert.model_dump())
        with suppress(OSError):
            advice = "`tracker show RUN --stacks` prints every stack"
            print(printable(f"tracker: {alert.message}. {advice}"), file=sys.stderr, flush=True)
        for listener in self.settings["listeners"]:
            call = pickle.loads(bytes.fromhex(listener))
            threading.Thread(target=call, args=(alert,)).start()

    def _write(self, *events: Message) -> None:
        """No attempt may change an earlier one's file, or add to one that a URL has got whole."""
        sealed = self.is_orphan and self.settings["is_mirrored"]
        if events and not sealed and not os.path.exists(self.settings["next_log"]):
            lines = (json.dumps(each, separators=(",", ":")) + "\n" for each in events)
            with suppress(OSError):
                os.write(self.settings["log"], "".join(lines).encode())
