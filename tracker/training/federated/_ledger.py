"""The bookkeeping of one round."""

from collections import defaultdict

from tracker.events import ClientFailure, ClientResult, Costs
from tracker.training.federated._costs import sum_costs
from tracker.training.federated._messages import Answer, Failure, Spent, Update
from tracker.training.federated._weights import size_of


class Ledger:
    """Owns one round's lists of updates and failures, and the time and bytes spent on each client."""

    def __init__(self, remote: bool) -> None:
        self._remote = remote
        self._on_client: defaultdict[str, Costs] = defaultdict(Costs)
        self._on_server: defaultdict[str, float] = defaultdict(float)
        self.updates: dict[str, Update] = {}
        self.failures: dict[str, Failure] = {}
        self.first_error: Exception | None = None
        #: The time that the server spent on the round as a whole, not on any one client.
        self.shared_seconds = 0.0

    def answered(self, name: str, answer: Answer, bytes_down: int) -> None:
        """Records one request and its answer. An exchange that is repeated is counted twice."""
        reply = answer.reply
        spent = reply.spent if isinstance(reply, Update | Failure) else Spent()
        silent = isinstance(reply, Failure) and reply.kind == "no_answer"
        costs = Costs(
            seconds=spent.compute + spent.copying + spent.communication,
            compute_seconds=spent.compute,
            copy_seconds=spent.copying,
            communication_seconds=spent.communication,
            bytes_up=0 if silent else size_of(answer.tensors),
            bytes_down=bytes_down if answer.delivered else 0,
        )
        self._on_client[name] = sum_costs([self._on_client[name], costs])
        self._on_server[name] += answer.seconds
        self.first_error = self.first_error or answer.error

    def charge(self, name: str, seconds: float) -> None:
        self._on_server[name] += seconds

    def client_events(self, with_values: bool) -> list[ClientResult | ClientFailure]:
        results = [
            ClientResult(
                client=name,
                examples=update.examples,
                values={key: mean for key, (mean, _) in update.means.items() if with_values},
                costs=sum_costs([self._on_client[name], _communication(self._on_server[name])]),
            )
            for name, update in self.updates.items()
        ]
        failures = [
            ClientFailure(client=name, kind=failure.kind, message=failure.reason)
            for name, failure in self.failures.items()
        ]
        return [*results, *failures]

    def costs(self, seconds: float) -> Costs:
        """Totals the round. Remote clients work in parallel, so only the slowest one's time counts."""
        clients = list(self._on_client.values())
        everyone = sum_costs(clients)
        timed = (
            max(clients, key=lambda each: each.seconds) if self._remote and clients else everyone
        )
        server = self.shared_seconds + sum(self._on_server.values())
        return Costs(
            seconds=seconds,
            compute_seconds=timed.compute_seconds,
            copy_seconds=timed.copy_seconds,
            communication_seconds=timed.communication_seconds + server,
            bytes_up=everyone.bytes_up,
            bytes_down=everyone.bytes_down,
        )


def _communication(seconds: float) -> Costs:
    return Costs(seconds=seconds, communication_seconds=seconds)
