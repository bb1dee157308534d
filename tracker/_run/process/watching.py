"""Starting a rank's watchdog, and telling the other ranks where rank 0's is."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from tracker._log.format import file_name
from tracker._log.writer import LogWriter
from tracker._shared.network import own_address, routable_address
from tracker._shared.urls import url_of
from tracker._watchdog import finding
from tracker._watchdog.client import STALL_SECONDS, Address, Log, Watchdog
from tracker.events import Start


class _Ranks(Protocol):
    rank: int
    size: int
    master_address: str

    def agree(self, label: str, report: Any, decide: Any) -> Any: ...


class Watching:
    """Owns the watchdog, and the search for the store that its address is left in."""

    def __init__(self) -> None:
        self.dog = Watchdog()
        self._search: finding.Search | None = None

    def start(self, ranks: _Ranks, writer: LogWriter, first: Start, plugins: Sequence[Any]) -> None:
        """Every rank calls it."""
        address = None
        if ranks.size > 1:
            finding.call_off()
            address = ranks.agree(
                "tracker.start", None, lambda _: self._listen(ranks.master_address)
            )
        elif (place := finding.place_in_job())[0] == 0 and place[1] > 1:
            is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(place[1])
            if address := self._listen("" if is_one_node else os.environ.get("MASTER_ADDR", "")):
                self._search = finding.publish(address)
        if ranks.rank == 0:
            next_path = writer.path.with_name(file_name(first.attempt + 1))
            given = [each.stall_seconds for each in plugins if hasattr(each, "stall_seconds")]
            listeners = filter(None, (getattr(each, "stall_listener", None) for each in plugins))
            self.dog.start(
                Log(writer.path, next_path, url_of(writer.dir) is not None),
                ranks.size - 1,
                given[-1] if given else STALL_SECONDS,
                [partial(each, first.name, first.run_id) for each in listeners],
            )
        elif address:
            self.dog.join(ranks.rank, address)

    def _listen(self, master: str) -> Address | None:
        with suppress(OSError):
            return self.dog.listen(own_address(routable_address(master)))
        return None

    def close(self) -> None:
        if self._search:
            self._search.stop()
        self.dog.close()
