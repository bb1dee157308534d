"""Tracks each client of a Flower app that has its own strategy, without importing torch."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from tracker import Run
from tracker.events import ClientFailure, ClientResult, Costs, RoundEnd
from tracker.training.federated._costs import sum_costs

_RECORD = "tracker"
_MAX_VALUES = 1000
_LONGEST_TEXT = 2000


def timed(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """A ``ClientApp`` mod that adds the client's name and its compute time to each reply."""
    began = time.perf_counter()
    reply = call_next(message, context)
    if reply.has_content():
        config = context.node_config
        name = config.get("client", config.get("partition-id", context.node_id))
        # Strategies average every MetricRecord, and leave a ConfigRecord alone.
        reply.content[_RECORD] = ConfigRecord(
            {"client": str(name), "seconds": time.perf_counter() - began}
        )
    return reply


@contextmanager
def track(
    run: Run, grid: Grid, *, rounds: int | None = None, weighted_by: str = "num-examples"
) -> Iterator[Grid]:
    """Yields a wrapper of ``grid`` that records each round's clients in ``run``.

    ``rounds`` gives the console its ETA. ``weighted_by`` is the metric that counts examples.
    """
    tracked = _TrackedGrid(run, grid, rounds, weighted_by)
    try:
        yield cast(Grid, tracked)
    finally:
        tracked.end_round()


@dataclass
class _NodeResult:
    """What one node has reported and cost in the current round."""

    examples: int = 0
    values: dict[str, float] = field(default_factory=dict)
    costs: Costs = field(default_factory=Costs)
    answered: bool = False


class _TrackedGrid:
    """Wraps a grid, and owns the current round's results and the costs of all rounds so far."""

    def __init__(self, run: Run, grid: Grid, rounds: int | None, weighted_by: str) -> None:
        self._run, self._grid = run, grid
        self._rounds, self._weighted_by = rounds or 0, weighted_by
        self._round = 0
        self._epoch: Generator[int, None, None] | None = None
        self._began = 0.0
        self._names: dict[int, str] = {}
        self._results: dict[int, _NodeResult] = {}
        self._failures: dict[int, tuple[str, str]] = {}
        self._costs = self._total = Costs()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        messages = list(messages)
        kinds = {message.metadata.message_type.partition(".")[0] for message in messages}
        training = MessageType.TRAIN in kinds
        if training or (MessageType.EVALUATE in kinds and self._epoch is None):
            self._begin_round()
        replies = None
        if self._epoch is not None and kinds & {MessageType.TRAIN, MessageType.EVALUATE}:
            for _ in self._run.steps([None], "train" if training else "valid"):
                replies = list(self._grid.send_and_receive(messages, timeout=timeout))
                self._observe(messages, replies, training)
        if replies is None:  # the messages belong to no round, or a plugin has stopped the run
            replies = list(self._grid.send_and_receive(messages, timeout=timeout))
        return replies

    def _begin_round(self) -> None:
        self.end_round()
        self._round += 1
        epochs = self._run.epochs(max(self._round, self._rounds))
        if next(epochs, None) is not None:
            self._epoch = cast("Generator[int, None, None]", epochs)
            self._began = time.perf_counter()

    def _observe(self, messages: list[Message], replies: list[Message], training: bool) -> None:
        asked = {message.metadata.dst_node_id: message for message in messages}
        # Flower sends some errors in its own name, so go by the message that is answered.
        nodes = {message.metadata.message_id: node for node, message in asked.items()}
        answers = {
            nodes.get(reply.metadata.reply_to_message_id, reply.metadata.src_node_id): reply
            for reply in replies
        }
        slowest, totals, weights = 0.0, defaultdict[str, float](float), defaultdict[str, int](int)
        for node, message in asked.items():
            result, reply = self._results.setdefault(node, _NodeResult()), answers.get(node)
            result.costs = _plus(result.costs, bytes_down=_size(message.content))
            if reply is None:
                self._failures[node] = ("no_answer", "it did not answer in time")
            elif reply.has_error():
                self._failures[node] = ("error", (reply.error.reason or "")[:_LONGEST_TEXT])
            else:
                examples, values = self._metrics(reply.content)
                seconds = self._seconds(node, reply.content)
                slowest = max(slowest, seconds)
                result.answered = True
                result.examples = examples if training else result.examples
                result.values |= {k if training else f"valid/{k}": v for k, v in values.items()}
                size = _size(reply.content)
                result.costs = _plus(
                    result.costs, seconds=seconds, compute_seconds=seconds, bytes_up=size
                )
                for name, value in values.items() if examples else ():
                    totals[name] += value * examples
                    weights[name] += examples
        self._costs = _plus(self._costs, compute_seconds=slowest)
        means = {name: totals[name] / weights[name] for name in totals}
        self._run.log(means, n=max(weights.values(), default=0))

    def _metrics(self, content: RecordDict) -> tuple[int, dict[str, float]]:
        values = {
            name[:_LONGEST_TEXT]: float(value)
            for record in content.metric_records.values()
            for name, value in record.items()
            if name and isinstance(value, int | float)
        }
        examples = values.pop(self._weighted_by, 1.0)
        kept = dict(list(values.items())[:_MAX_VALUES])
        return (int(examples) if 0 <= examples < 2**48 else 0), kept

    def _seconds(self, node: int, content: RecordDict) -> float:
        """Reads what the ``timed`` mod added, if it is there."""
        record = content.config_records.get(_RECORD, ConfigRecord())
        name, seconds = record.get("client"), record.get("seconds")
        if isinstance(name, str) and name:
            self._names[node] = name[:200]
        return seconds if isinstance(seconds, float) and 0 <= seconds < math.inf else 0.0

    def end_round(self) -> None:
        if self._epoch is None:
            return
        run, costs = self._run, _plus(self._costs, seconds=time.perf_counter() - self._began)
        answered = [(self._name(n), each) for n, each in self._results.items() if each.answered]
        for name, result in answered:
            run.emit(
                ClientResult(
                    client=name, examples=result.examples, values=result.values, costs=result.costs
                )
            )
        for node, (kind, message) in self._failures.items():
            run.emit(ClientFailure(client=self._name(node), kind=kind, message=message))
        for result in self._results.values():
            costs = _plus(costs, bytes_up=result.costs.bytes_up, bytes_down=result.costs.bytes_down)
        self._total = sum_costs([self._total, costs])
        run.emit(
            RoundEnd(
                clients=len(answered),
                failed=len(self._failures),
                examples=sum(result.examples for _, result in answered),
                costs=costs,
                total=self._total,
            )
        )
        self._epoch.close()
        self._epoch, self._results, self._failures, self._costs = None, {}, {}, Costs()

    def _name(self, node: int) -> str:
        return self._names.get(node, str(node))


def _size(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.values())


def _plus(costs: Costs, **amounts: float) -> Costs:
    return sum_costs([costs, Costs.model_validate(amounts)])
