"""The ranks' connections, over a gloo group of our own.

They are point-to-point messages that threads receive, not collectives. That is what lets a rank
that ran out of data go on into DDP's ``join``, and what tells which rank it was that died. The ranks
form a tree, so that rank 0 talks to no more of them in a large job than in a small one.
"""

import pickle
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch

from tracker._run.distributed.ranks import Decide, Ranks
from tracker.errors import RankError

_Result = TypeVar("_Result")
_FOREVER = timedelta(days=3650)
CHILDREN = 8
#: A message begins with its length, in a part of this size that holds most messages whole.
_FIRST_BYTES = 4096
#: Loops send a message every two seconds anyway, so this is for a script that has none, or hangs.
_IDLE_SECONDS = 5.0


class GlooRanks(Ranks):
    """Owns the gloo group, its threads and queues, and what is known of each neighbour."""

    def __init__(self, group: Any, master_address: str, timeout: float) -> None:
        self._group, self.master_address, self._timeout = group, master_address, timeout
        self.rank, self.size = group.rank(), group.size()
        self._parents = [_parent(self.rank)] if self.rank else []
        first = self.rank * CHILDREN + 1
        self._children = list(range(first, min(first + CHILDREN, self.size)))
        self._peers = [*self._parents, *self._children]
        self._inboxes: dict[int, queue.SimpleQueue[Any]] = {
            peer: queue.SimpleQueue() for peer in self._peers
        }
        self._collected: dict[int, queue.SimpleQueue[Any]] = {
            rank: queue.SimpleQueue() for rank in range(1, 0 if self.rank else self.size)
        }
        self._outbox: queue.SimpleQueue[tuple[Sequence[int], str, bytes] | None] = (
            queue.SimpleQueue()
        )
        self._take: Callable[[], Any] = lambda: None
        self._attachments: deque[Any] = deque()
        self._sending_up, self._sent_at = threading.Lock(), time.monotonic()
        self._left: set[int] = set()
        self._gone: dict[int, str] = {}
        self._failure: str | None = None
        self._close_sent: set[int] = set()
        self._closed = False
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._listeners = [
            threading.Thread(target=self._listen, args=(peer,), daemon=True) for peer in self._peers
        ]
        for thread in (self._sender, *self._listeners):
            thread.start()

    # The threads

    def _send_all(self) -> None:
        closed: set[int] = set()  # nobody there would take another message
        while outgoing := self._outbox.get():
            peers, kind, message = outgoing
            peers = [peer for peer in peers if peer not in closed]
            closed.update(peers if kind == "close" else ())
            data = bytearray((len(message).to_bytes(8) + message).ljust(_FIRST_BYTES))
            whole = torch.frombuffer(data, dtype=torch.uint8)
            parts = [part for part in (whole[:_FIRST_BYTES], whole[_FIRST_BYTES:]) if len(part)]
            for peer in peers:
                with suppress(RuntimeError):  # its listener reports a dead peer
                    for part in parts:
                        self._group.send([part], peer, 0).wait(timedelta(seconds=self._timeout))

    def _post(self, peers: Sequence[int], *message: Any) -> None:
        if peers:
            self._outbox.put((peers, message[0], pickle.dumps(((), *message))))

    def _post_up(self, *message: Any, attach: bool = True) -> None:
        with self._sending_up:
            attachments = [*filter(None, [self._take()]), *self.attachments()] if attach else []
            if attachments or message != ("nothing",):
                self._outbox.put((self._parents, message[0], pickle.dumps((attachments, *message))))
            self._sent_at = time.monotonic()

    def _receive(self, peer: int) -> Any:
        def fill(memory: Any) -> None:
            self._group.recv([torch.frombuffer(memory, dtype=torch.uint8)], peer, 0).wait(_FOREVER)

        fill(data := bytearray(_FIRST_BYTES))
        if (size := 8 + int.from_bytes(data[:8])) > _FIRST_BYTES:
            data = data.ljust(size)
            fill(memoryview(data)[_FIRST_BYTES:])
        return pickle.loads(memoryview(data)[8:])

    def _listen(self, peer: int) -> None:
        """What is passed on is passed on here, so that every rank gets it in the same order."""
        while peer not in self._gone:
            try:
                attachments, kind, *details = self._receive(peer)
            except Exception:
                self._note_gone(peer, "failed", f"rank {peer} died")
                break
            self._attachments += attachments
            if kind == "left":
                self._note_left(details[0], peer)
            elif kind == "failure":
                self._note_failure(details[0], peer)
            elif kind == "collect" and self.rank:
                self._post(self._parents, kind, *details)
            elif kind == "collect":
                self._collected[details[0]].put(details[1:])
            elif kind == "close":
                status, reason = details
                self._send_close([peer], "answered", "")  # which ends the thread that listens to us
                self._note_gone(
                    peer, status, f"rank {peer} {status}" + (f": {reason}" if reason else "")
                )
            elif kind == "agree":
                self._post(self._children if peer in self._parents else (), kind, *details)
                self._inboxes[peer].put(details)

    def _note_gone(self, peer: int, status: str, message: str) -> None:
        self._gone[peer] = message
        if status == "failed":
            self._note_failure(message, peer)
        if peer in self._collected:
            self._collected[peer].put(None)
        self._wake()

    def _note_failure(self, message: str, source: int) -> None:
        if self._failure is None:
            self._failure = message
            self._post(self._others(source), "failure", message)
            for reports in self._collected.values():
                reports.put(None)
            self._wake()

    def _note_left(self, serial: int, source: int) -> None:
        if serial not in self._left:
            self._left.add(serial)
            self._post(self._others(source), "left", serial)
            self._wake()

    def _others(self, source: int) -> list[int]:
        return [peer for peer in self._peers if peer != source]

    def _wake(self) -> None:
        for inbox in self._inboxes.values():
            inbox.put(None)

    def _send_close(self, peers: Sequence[int], status: str, reason: str) -> None:
        untold = [peer for peer in peers if peer not in self._close_sent]
        self._close_sent.update(untold)
        self._post([peer for peer in untold if peer > self.rank], "close", status, reason)
        if any(peer < self.rank for peer in untold):
            self._post_up("close", status, reason)

    # Any thread

    def attach_to_messages(self, take: Callable[[], Any]) -> None:
        self._take = take

    def attachments(self) -> list[Any]:
        return [self._attachments.popleft() for _ in range(len(self._attachments))]

    def send_attachments_if_idle(self) -> None:
        is_idle = time.monotonic() > self._sent_at + _IDLE_SECONDS
        if self.rank and is_idle:
            self._post_up("nothing")

    # The thread that saves

    def collect(self, report: _Result) -> list[_Result]:
        if self.rank != 0:
            self._post(self._parents, "collect", self.rank, report)
            return []
        reports, deadline = [report], time.monotonic() + self._timeout
        for rank, collected in self._collected.items():
            theirs = None
            with suppress(queue.Empty):
                theirs = collected.get(timeout=max(0.0, deadline - time.monotonic()))
            if theirs is None:
                raise self._absent(rank, "the end of a save", self._failure or self._gone.get(rank))
            reports += theirs
        return reports

    # The training thread

    def leave_pass(self, serial: int) -> None:
        self._note_left(serial, self.rank)

    def agree(self, label: str, report: Any, decide: Decide[_Result]) -> _Result:
        result: _Result = self._exchange(None, label, report, decide, True)
        return result

    def agree_in_pass(
        self, serial: int, label: str, report: Any, decide: Decide[_Result], *, attach: bool = True
    ) -> _Result | None:
        result: _Result | None = (
            None if serial in self._left else self._exchange(serial, label, report, decide, attach)
        )
        return result

    def _exchange(
        self, serial: int | None, label: str, report: Any, decide: Decide[Any], attach: bool
    ) -> Any:
        if self._closed:
            return decide([report])
        reports = {self.rank: report}
        for child in self._children:
            if not (theirs := self._await(child, serial, label)):
                return None
            reports |= theirs[0]
        if self.rank != 0:
            self._post_up("agree", serial, label, reports, attach=attach)
            answer = self._await(self._parents[0], serial, label)
            return answer[0] if answer else None
        result = decide([reports[rank] for rank in range(self.size)])
        self._post(self._children, "agree", serial, label, result)
        return result

    def _await(self, peer: int, serial: int | None, label: str) -> list[Any]:
        """Returns a list with the peer's payload, which is empty if a rank has left the pass."""
        inbox = self._inboxes[peer]
        # The absent rank's own parent gives up first, so that it is the one to name it.
        is_child = peer > self.rank
        deadline = time.monotonic() + self._timeout * (0.9 ** _depth(self.rank) if is_child else 2)
        while True:
            # The flags are read before the inbox: what was sent ahead of them is in it by then.
            left, gone = serial in self._left, self._failure or self._gone.get(peer)
            if left and is_child:
                return []
            try:
                wait = 0.0 if left or gone else max(0.0, deadline - time.monotonic())
                message = inbox.get(timeout=wait)
            except queue.Empty:
                if left:
                    return []
                raise self._absent(peer, label, gone) from None
            if message is None:
                continue
            their_serial, their_label, payload = message
            if (their_serial, their_label) == (serial, label):
                return [payload]
            if their_serial not in self._left:  # else it is from an exchange that a rank has left
                raise RankError(
                    f"rank {peer} is at {their_label} while rank {self.rank} is at {label}; every "
                    "rank must make the same passes, or use run.steps(..., sync=False)"
                )

    def _absent(self, peer: int, label: str, gone: str | None) -> RankError:
        if gone:
            return RankError(f"{gone} (rank {self.rank} was waiting at {label})")
        return RankError(
            f"rank {peer} did not reach {label} within {self._timeout:g} s; if it is only slow, "
            "raise tracker.start(rank_timeout=...)"
        )

    def failure(self, wait: float = 0.0) -> str | None:
        deadline = time.monotonic() + wait
        while self._failure is None and time.monotonic() < deadline:
            time.sleep(0.02)
        return self._failure

    def close(self, status: str, reason: str) -> None:
        self._closed = True
        self._send_close(self._peers, status, reason)
        deadline = time.monotonic() + 5.0
        for thread in self._listeners:
            thread.join(max(0.0, deadline - time.monotonic()))
        self._outbox.put(None)
        self._sender.join(max(0.0, deadline - time.monotonic()))


def _parent(rank: int) -> int:
    return (rank - 1) // CHILDREN


def _depth(rank: int) -> int:
    return _depth(_parent(rank)) + 1 if rank else 0
