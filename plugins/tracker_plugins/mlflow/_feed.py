"""Moving events through an outbox, with the run's claim kept ahead of what it holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from tracker.events import ClientFailure, ClientResult, End, Event, Metrics, SystemSample
from tracker_plugins.mlflow import _names as names
from tracker_plugins.mlflow._clients import Clients
from tracker_plugins.mlflow._history import Claim, Tally
from tracker_plugins.mlflow._outbox import Outbox
from tracker_plugins.mlflow._runs import Runs, set_tags
from tracker_plugins.mlflow._store import Refused, Store
from tracker_plugins.mlflow._translate import Translator

if TYPE_CHECKING:
    from mlflow.entities import Run

_EVENTS_AT_ONCE = 5000


@dataclasses.dataclass
class Feed:
    """The delivery to one MLflow run."""

    store: Store
    runs: Runs
    outbox: Outbox
    translator: Translator
    claim: Claim
    tally: Tally
    #: Events to go through before those that the follower offers.
    missed: Iterator[Event]

    def __post_init__(self) -> None:
        # MLflow is several times slower on points that it has than on new ones. If it refused
        # some, offer all of them again.
        self._skip = 0 if names.REFUSED in self.run.data.tags else self.claim.delivered
        self._delivered = self.claim.delivered
        self._ended = False
        self._clients = Clients(self.store, self.outbox)

    @property
    def sent(self) -> int:
        return self.outbox.sent + self._clients.sent

    @property
    def run(self) -> Run:
        return self.outbox.run

    def deliver(self, waiting: list[Event]) -> None:
        """Empties ``waiting``. After a failure, the next call goes on where this one stopped."""
        self._send()
        while missed := list(islice(self.missed, _EVENTS_AT_ONCE)):
            self._take(missed)
            self._send()
        self._take(waiting)
        waiting.clear()
        self._send()
        if self._ended:
            self._stake()
            self.runs.delete_twins(self.run)
            self._clients.list_children()
            self._ended = False

    def _take(self, events: Sequence[Event]) -> None:
        for event in events:
            self.tally.add(event)
            if isinstance(event, (Metrics, SystemSample)):
                if self.tally.count > self._skip:
                    self.translator.add(event, self.tally)
            elif isinstance(event, (ClientResult, ClientFailure)):
                self._clients.add(event)
            else:
                self._ended = self._ended or isinstance(event, End)
                self.translator.add(event, self.tally)

    def _send(self) -> None:
        if self.tally.count > self.claim.upto.count:
            self._stake()
        self.outbox.send()
        self._clients.send()
        self._delivered = max(self._delivered, self.tally.count)

    def _stake(self) -> None:
        ahead = self.tally.count >= self.claim.upto.count
        claim = Claim(
            dataclasses.replace(self.tally if ahead else self.claim.upto), self._delivered
        )
        try:
            set_tags(self.store, self.run.info.run_id, {names.HISTORY: claim.to_tag()})
        except Refused:
            self.outbox.current()
            raise
        self.claim = claim
