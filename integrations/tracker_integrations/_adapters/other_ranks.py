"""A rank that opens no run still sends rank 0 its stacks, its last lines and its node's readings."""

import atexit
import threading
from pathlib import Path

from tracker._watchdog import finding
from tracker._watchdog.client import Address, Watchdog
from tracker_plugins import system
from tracker_plugins.output import printing
from tracker_plugins.output.forwarding import Forwarder

_joined: "list[_OtherRank]" = []


def join_rank_zero(*, with_output: bool) -> None:
    if not _joined and (rank := finding.place_in_job()[0]):
        _joined.append(_OtherRank(rank, with_output))


class _OtherRank:
    """Owns this rank's watchdog, from when rank 0's has been found until the process exits."""

    def __init__(self, rank: int, with_output: bool) -> None:
        self._rank, self._watchdog = rank, Watchdog()
        self._with_output, self._output = with_output, Forwarder()
        if with_output:  # a run that the ranks open together takes this listener over
            printing.early.append(printing.Listener())
        self._ended = threading.Event()
        self._search = finding.look_up(self._join)
        atexit.register(self._close)

    def _join(self, address: Address) -> None:
        self._watchdog.join(self._rank, address)
        if self._with_output:
            self._output.begin(self._rank, self._watchdog.forward)
        if system.is_first_on_node(self._rank):
            options = system.System.Options()
            system.sample(options, self._rank, Path.cwd(), self._watchdog.forward, self._ended)

    def _close(self) -> None:
        self._ended.set()
        if self._search.stop():
            self._search.try_once()
        self._output.close()
        self._watchdog.close()
