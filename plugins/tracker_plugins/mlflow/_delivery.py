"""Moves events through an outbox, always saving the run's watermark before the events are sent."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from tracker.events import ClientFailure, ClientResult, End, Event, Metrics, SystemSample, Tags
from tracker_plugins.mlflow import _names as names
from tracker_plugins.mlflow._clients import Clients
from tracker_plugins.mlflow._history import Digest, Watermark
from tracker_plugins.mlflow._outbox import Outbox
from tracker_plugins.mlflow._runs import Runs, set_tags, sweep_parent
from tracker_plugins.mlflow._store import Refused, Store
from tracker_plugins.mlflow._translate import Translator

if TYPE_CHECKING:
    from mlflow.entities import Run

_EVENTS_AT_ONCE = 5000


@dataclasses.dataclass
class Delivery:
    """Owns the progress of delivery to one MLflow run: the digest so far and the saved watermark."""

    store: Store
    runs: Runs
    outbox: Outbox
    translator: Translator
    watermark: Watermark
    digest: Digest
    #: Earlier events that MLflow may lack. They are sent before those that the follower offers.
    missed: Iterator[Event]

    def __post_init__(self) -> None:
        # MLflow is several times slower on points that it has than on new ones. If it refused
        # some, offer all of them again.
        self._skip = 0 if names.REFUSED in self.run.data.tags else self.watermark.delivered
        self._delivered = self.watermark.delivered
        self._ended = False
        self._sweep: Mapping[str, str] = {}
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
            self._translate_all(missed)
            self._send()
        self._translate_all(waiting)
        waiting.clear()
        self._send()
        sweep = self.outbox.tag_value("sweep_id") or self._sweep.get("sweep_id")
        if sweep and (self._ended or not self.outbox.tag_value(names.PARENT)):
            name = self.outbox.tag_value("sweep") or self._sweep.get("sweep") or "sweep"
            self.outbox.tag(names.PARENT, sweep_parent(self.store, self.run, sweep, name))
            self._send()
        if self._ended:
            self._save_watermark()
            self.runs.delete_duplicates(self.run)
            self._clients.list_children()
            self._ended = False

    def _translate_all(self, events: Sequence[Event]) -> None:
        for event in events:
            self.digest.add(event)
            if isinstance(event, (Metrics, SystemSample)):
                if self.digest.count > self._skip:
                    self.translator.add(event, self.digest)
            elif isinstance(event, (ClientResult, ClientFailure)):
                self._clients.add(event)
            else:
                self._ended = self._ended or isinstance(event, End)
                if isinstance(event, Tags) and "sweep_id" in event.tags:
                    self._sweep = event.tags
                self.translator.add(event, self.digest)

    def _send(self) -> None:
        if self.digest.count > self.watermark.upto.count:
            self._save_watermark()
        self.outbox.send()
        self._clients.send()
        self._delivered = max(self._delivered, self.digest.count)

    def _save_watermark(self) -> None:
        ahead = self.digest.count >= self.watermark.upto.count
        watermark = Watermark(
            dataclasses.replace(self.digest if ahead else self.watermark.upto), self._delivered
        )
        try:
            set_tags(self.store, self.run.info.run_id, {names.HISTORY: watermark.to_tag()})
        except Refused:
            self.outbox.fetch_run()
            raise
        self.watermark = watermark
