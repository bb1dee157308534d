"""Keeps a child run in MLflow for each client of a federated run."""

from tracker.events import ClientFailure, ClientResult
from tracker_plugins.mlflow import _names as names
from tracker_plugins.mlflow import _runs as runs
from tracker_plugins.mlflow._outbox import Outbox, milliseconds
from tracker_plugins.mlflow._store import Store


class Clients:
    """Owns an outbox for each client. As with one outbox, ``send`` may be repeated after a failure.

    The children share their parent's watermark and status, and are replaced along with it.
    """

    def __init__(self, store: Store, parent: Outbox) -> None:
        self._store = store
        self._parent = parent
        self._exist = names.FEDERATED in parent.run.data.tags
        self._waiting: dict[str, list[ClientResult | ClientFailure]] = {}
        self._outboxes: dict[str, Outbox] = {}
        self._listed = False

    @property
    def sent(self) -> int:
        return sum(outbox.sent for outbox in self._outboxes.values())

    def add(self, event: ClientResult | ClientFailure) -> None:
        self._exist = True
        self._parent.tag(names.FEDERATED, "true")
        self._waiting.setdefault(names.fit(event.client, names.MAX_KEY), []).append(event)

    def send(self) -> None:
        """Sends the clients' events. The parent's outbox must have been sent first."""
        if not self._exist:
            return
        if not self._listed:
            self.list_children()
        for client, events in list(self._waiting.items()):
            outbox = self._outboxes.get(client) or self._create(client, events[0].time)
            for event in self._waiting.pop(client):
                _translate(event, outbox)
        for outbox in self._outboxes.values():
            outbox.status = self._parent.status
            outbox.send()

    def list_children(self) -> None:
        """Finds the child runs, and deletes any duplicate that a timed-out request created."""
        found = runs.children(self._store, self._parent.run) if self._exist else []
        for run in sorted(found, key=lambda run: not run.data.metrics):
            client = run.data.tags[names.CLIENT]
            known = self._outboxes.setdefault(client, Outbox(self._store, run))
            if known.run.info.run_id != run.info.run_id and not run.data.metrics:
                with self._store.request() as mlflow:
                    mlflow.delete_run(run.info.run_id)
        self._listed = True

    def _create(self, client: str, time: float) -> Outbox:
        parent = self._parent.run.info
        tags = {names.PARENT: parent.run_id, names.CLIENT: client}
        self._listed = False  # if the reply is lost, look before creating it again
        with self._store.request() as mlflow:
            run = mlflow.create_run(parent.experiment_id, milliseconds(time), tags, client)
        self._listed = True
        return self._outboxes.setdefault(client, Outbox(self._store, run))


def _translate(event: ClientResult | ClientFailure, outbox: Outbox) -> None:
    if isinstance(event, ClientFailure):
        values = {names.ROUND + "failed": 1.0}
        outbox.tag("tracker.failure", f"round {event.step}: {event.kind}: {event.message}")
    else:
        counts = {"failed": 0, "examples": event.examples, **event.costs.model_dump()}
        values = {names.ROUND + name: float(value) for name, value in counts.items()} | event.values
    outbox.points(values, event.step, event.time)
