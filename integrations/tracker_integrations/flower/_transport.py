"""Sends the server's requests to clients through a Flower ``Grid``."""

from collections.abc import Iterator, Sequence
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from tracker.plugin import warn
from tracker.training.federated._messages import Answer, FailureKind, Refusal, Request, Weights
from tracker_integrations.flower import _wire
from tracker_integrations.flower._names import GREETING

_POLL_SECONDS = 0.25
_WARN_AFTER_SECONDS = 60
_NO_ANSWER_CODES = (
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
)


class FlowerTransport:
    """Owns the map from Flower's nodes to client names. ``records`` go with every request."""

    remote = True

    def __init__(
        self, grid: Grid, names: Sequence[str], timeout: float, records: RecordDict, clock: Any
    ) -> None:
        self.names, self._clock = names, clock
        self._grid, self._timeout, self._records = grid, timeout, records
        #: The client name that each node gave, in the order of their answers.
        self._client_names: dict[int, str] = {}
        self._greeted: set[int] = set()
        self._greetings: dict[int, str | None] = {}
        #: Clients that did not connect in time. They are not waited for again until they are back.
        self._absent: set[str] = set()

    def ask(self, names: Sequence[str], request: Request, tensors: Weights) -> Iterator[Answer]:
        nodes = self._find(names)
        began = self._clock.perf_counter()
        content = _wire.pack(request, tensors)
        content.update(self._records)
        sent = {name: self._push(content, node, MessageType.TRAIN) for name, node in nodes.items()}
        del content
        push_seconds = (self._clock.perf_counter() - began) / max(len(sent), 1)
        deadline = self._clock.monotonic() + self._timeout
        for name in names:
            if message_id := sent.get(name):
                yield self._await(message_id, deadline, push_seconds)
            else:
                reason = f"no node with client={name!r} in its node config is connected"
                yield Answer(Refusal("no_answer", reason).failure, delivered=False)

    def _push(self, content: RecordDict, node: int, kind: str) -> str | None:
        # A reply expires with its request, and may be fetched only after another's timeout.
        message = Message(content, node, kind, ttl=2 * self._timeout + 600)
        return next(iter(self._grid.push_messages([message])), None)

    def _await(self, message_id: str, deadline: float, push_seconds: float) -> Answer:
        """Fetches this one reply; the others wait on the SuperLink and not in our memory."""
        while True:
            began = self._clock.perf_counter()
            try:
                if message := self._pull(message_id):
                    reply, tensors = _wire.unpack(_content(message), _wire.REPLIES)
                    return Answer(reply, tensors, push_seconds + self._clock.perf_counter() - began)
                if self._clock.monotonic() > deadline:
                    raise Refusal("no_answer", f"it did not answer in {self._timeout:g} s")
            except Refusal as refusal:
                return Answer(refusal.failure, seconds=push_seconds)
            self._clock.sleep(_POLL_SECONDS)

    def _pull(self, message_id: str) -> Message | None:
        try:
            return next(iter(self._grid.pull_messages([message_id])), None)
        except (ValueError, TypeError, LookupError) as error:  # from Flower's own decoding
            raise Refusal("error", f"its message cannot be read: {error}") from None

    def _find(self, names: Sequence[str]) -> dict[str, int]:
        """Maps each name to its node. It asks every time, since a restart changes a node's id."""
        began, warned = self._clock.monotonic(), False
        while True:
            online = set(self._grid.get_node_ids())
            for node in online - self._greeted:
                self._greeted.add(node)
                self._greetings[node] = self._push(RecordDict(), node, MessageType.QUERY)
            for node, message_id in list(self._greetings.items()):
                if message_id is None or node not in online:
                    self._greeted.remove(node)
                if node not in self._greeted or self._read_greeting(node, message_id or ""):
                    del self._greetings[node]
            nodes = {
                name: node for node, name in reversed(self._client_names.items()) if node in online
            }
            missing, waited = set(names) - nodes.keys(), self._clock.monotonic() - began
            worth_waiting = missing and (self._greetings or missing - self._absent)
            if not worth_waiting or waited > self._timeout:
                self._absent = (self._absent | missing) - nodes.keys()
                return {name: nodes[name] for name in names if name in nodes}
            if waited > _WARN_AFTER_SECONDS and not warned:
                warned = True
                warn(f"waiting up to {self._timeout:g} s for the clients {sorted(missing)!r:.500}")
            self._clock.sleep(_POLL_SECONDS)

    def _read_greeting(self, node: int, message_id: str) -> bool:
        """Reads a node's answer to the greeting. Returns False if there is none to read yet."""
        try:
            if (message := self._pull(message_id)) is None:
                return False
            record = _content(message).config_records.get(GREETING, ConfigRecord())
        except Refusal as refusal:
            if refusal.failure.kind == "no_answer":
                self._greeted.remove(node)
            else:
                warn(f"Flower node {node} takes no part: {refusal.failure.reason}")
            return True
        if not isinstance(name := record.get("client"), str) or name not in self.names:
            warn(f"Flower node {node} takes no part: the config has no client {name!r:.200}")
            return True
        if name in self._client_names.values():
            warn(f"another Flower node is client {name!r}; it is used once the first is gone")
        self._client_names[node] = name
        return True


def _content(message: Message) -> RecordDict:
    if message.has_error():
        kind: FailureKind = "no_answer" if message.error.code in _NO_ANSWER_CODES else "error"
        raise Refusal(kind, f"Flower reports: {message.error.reason}")
    return message.content
