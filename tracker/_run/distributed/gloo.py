"""Rank 0's connections to the other ranks, over a gloo group of our own.

They are point-to-point messages that threads receive, not collectives. That is what lets a rank
that ran out of data go on into DDP's ``join``, and what tells which rank it was that died.
"""

import itertools
import os
import pickle
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from tracker._run.distributed.network import reachable_interface, routable_address
from tracker._run.distributed.ranks import Decide, Ranks
from tracker._shared.text import warn
from tracker.errors import RankError

_Result = TypeVar("_Result")
_FOREVER = timedelta(days=3650)
#: Every send and receive has a timeout of its own, so this one covers only the connecting.
_CONNECT_TIMEOUT = timedelta(seconds=120)
_NOTICE_SECONDS = 30.0
_group_numbers = itertools.count()
_stores: list[Any] = []


def _store(timeout: float) -> tuple[Any, int, int]:
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    if not _stores:  # it is never closed: rank 0 may be hosting it, and a later run needs it again
        _stores.append(next(rendezvous("env://", timeout=timedelta(seconds=timeout))))
    found: tuple[Any, int, int] = _stores[0]
    return found


def meet(store: Any, rank: int, size: int, timeout: float) -> Any:
    """Waits for all ranks, and returns a part of the store that only they have used.

    torchrun's store outlives a restart, and its nodes count restarts differently. So each rank
    leaves a random word, and rank 0 answers each word that it finds with its own, which is the prefix.
    """
    word, began, noticed = os.urandom(8).hex(), time.monotonic(), False
    store.set(f"word/{rank}", word)
    fresh, absent = None, list(range(size))
    while True:
        if rank == 0:
            for key in (f"word/{each}" for each in absent):
                if store.check([key]):
                    store.set(f"answer/{store.get(key).decode()}", word)
        if fresh is None and store.check([f"answer/{word}"]):
            fresh = dist.PrefixStore(store.get(f"answer/{word}").decode(), store)  # type: ignore[attr-defined]
            fresh.set(f"here/{rank}", routable_address(os.environ.get("MASTER_ADDR", "")))
        if fresh is not None and fresh.check([f"here/{each}" for each in absent]):
            return fresh
        waited = time.monotonic() - began
        is_late = waited > timeout or (waited > _NOTICE_SECONDS and not noticed)
        if fresh is not None and (rank == 0 or is_late):
            absent = [each for each in absent if not fresh.check([f"here/{each}"])]
            if not absent:
                return fresh
        if is_late:
            names = "0" if fresh is None else ", ".join(map(str, absent))
            message = (
                f"rank {names} has not called tracker.start in {waited:.0f} s; "
                "call it on every rank, or pass distributed=False where only one tracks"
            )
            if waited > timeout:
                raise RankError(message)
            warn(message)
            noticed = True
        time.sleep(min(0.5, 0.01 + waited / 20))


class GlooRanks(Ranks):
    """Owns the gloo group, its threads and queues, and what is known of each peer."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        store, self.rank, self.size = _store(timeout)
        store = dist.PrefixStore(f"tracker/{next(_group_numbers)}", store)  # type: ignore[attr-defined]
        self._group = self._connect(meet(store, self.rank, self.size, timeout))
        self._peers = list(range(1, self.size)) if self.rank == 0 else [0]
        self._inboxes: dict[int, queue.SimpleQueue[Any]] = {
            peer: queue.SimpleQueue() for peer in self._peers
        }
        self._collected: dict[int, queue.SimpleQueue[Any]] = {
            peer: queue.SimpleQueue() for peer in self._peers
        }
        self._outbox: queue.SimpleQueue[tuple[Sequence[int], Any] | None] = queue.SimpleQueue()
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

    def _connect(self, store: Any) -> Any:
        addresses = [store.get(f"here/{rank}").decode() for rank in range(self.size)]
        try:
            with reachable_interface(addresses):
                return dist.ProcessGroupGloo(store, self.rank, self.size, _CONNECT_TIMEOUT)
        except RuntimeError as error:
            raise RankError(
                f"rank {self.rank} could not connect to the other ranks; set GLOO_SOCKET_IFNAME to "
                f"the network interface that joins the nodes, such as eth0 ({error})"
            ) from error

    # The threads

    def _send_all(self) -> None:
        while outgoing := self._outbox.get():
            peers, message = outgoing
            data = torch.frombuffer(bytearray(message), dtype=torch.uint8)
            for peer in peers:
                with suppress(RuntimeError):  # its listener reports a dead peer
                    for part in (torch.tensor([len(data)], device="cpu"), data):
                        self._group.send([part], peer, 0).wait(timedelta(seconds=self._timeout))

    def _post(self, peers: Sequence[int], *message: Any) -> None:
        self._outbox.put((peers, pickle.dumps(message)))

    def _receive(self, peer: int) -> Any:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._group.recv([size], peer, 0).wait(_FOREVER)
        data = bytearray(int(size))
        self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], peer, 0).wait(_FOREVER)
        return pickle.loads(data)

    def _listen(self, peer: int) -> None:
        while peer not in self._gone:
            try:
                kind, *details = message = self._receive(peer)
            except Exception:
                self._note_gone(peer, "failed", f"rank {peer} died")
                break
            if kind == "left":
                self._note_left(details[0], relay=self.rank == 0)
            elif kind == "collect":
                self._collected[peer].put(details)
            elif kind == "close":
                status, reason = details
                self._send_close([peer], "answered", "")  # which ends the thread that listens to us
                self._note_gone(
                    peer, status, f"rank {peer} {status}" + (f": {reason}" if reason else "")
                )
            else:
                self._inboxes[peer].put(message)

    def _note_gone(self, peer: int, status: str, message: str) -> None:
        self._gone[peer] = message
        self._collected[peer].put(None)
        if status == "failed":
            self._failure = self._failure or message
        self._wake()

    def _note_left(self, serial: int, *, relay: bool) -> None:
        if serial not in self._left:
            self._left.add(serial)
            if relay:
                self._post(self._peers, "left", serial)
            self._wake()

    def _wake(self) -> None:
        for inbox in self._inboxes.values():
            inbox.put(None)

    def _send_close(self, peers: Sequence[int], status: str, reason: str) -> None:
        untold = [peer for peer in peers if peer not in self._close_sent]
        self._close_sent.update(untold)
        self._post(untold, "close", status, reason)

    # The thread that saves

    def collect(self, report: _Result) -> list[_Result]:
        if self.rank != 0:
            self._post([0], "collect", report)
            return []
        reports, deadline = [report], time.monotonic() + self._timeout
        for peer in self._peers:
            theirs = None
            with suppress(queue.Empty):
                theirs = self._collected[peer].get(timeout=max(0.0, deadline - time.monotonic()))
            if theirs is None:
                raise self._absent(peer, "the end of a save", self._gone.get(peer))
            reports += theirs
        return reports

    # The training thread

    def leave_pass(self, serial: int) -> None:
        self._note_left(serial, relay=True)

    def agree(self, label: str, report: Any, decide: Decide[_Result]) -> _Result:
        result: _Result = self._exchange(None, label, report, decide)
        return result

    def agree_in_pass(
        self, serial: int, label: str, report: Any, decide: Decide[_Result]
    ) -> _Result | None:
        result: _Result | None = (
            None if serial in self._left else self._exchange(serial, label, report, decide)
        )
        return result

    def _exchange(self, serial: int | None, label: str, report: Any, decide: Decide[Any]) -> Any:
        if self._closed:
            return decide([report])
        if self.rank != 0:
            self._post([0], "agree", serial, label, report)
            answer = self._await(0, serial, label)
            return answer[0] if answer else None
        reports = [report]
        for peer in self._peers:
            if not (theirs := self._await(peer, serial, label)):
                return None
            reports += theirs
        result = decide(reports)
        self._post(self._peers, "agree", serial, label, result)
        return result

    def _await(self, peer: int, serial: int | None, label: str) -> list[Any]:
        """Returns a list with the peer's payload, which is empty if a rank has left the pass."""
        inbox = self._inboxes[peer]
        # The others wait longer, so that rank 0 is the one to name who is absent.
        deadline = time.monotonic() + self._timeout * (1 if self.rank == 0 else 2)
        while True:
            # The flags are read before the inbox: what was sent ahead of them is in it by then.
            left, gone = serial in self._left, self._failure or self._gone.get(peer)
            if left and self.rank == 0:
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
            _, their_serial, their_label, payload = message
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
