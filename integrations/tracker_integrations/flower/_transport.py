"""Reaching clients through a Flower ``Grid``."""

import time
from collections.abc import Iterator, Mapping, Sequence

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from tracker.plugin import warn
from tracker.training.federated._messages import Answer, FailureKind, Refusal, Request, Weights
from tracker_integrations.flower import _wire
from tracker_integrations.flower._apps import GREETING

_POLL_SECONDS = 0.25
_QUIET_SECONDS = 60
_SILENCE = (
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
)


class FlowerTransport:
    remote = True

    def __init__(
        self, grid: Grid, names: Sequence[str], timeout: float, records: Mapping[str, ConfigRecord]
    ) -> None:
        """``records`` go along with every request."""
        self.names = names
        self._grid, self._timeout, self._records = grid, timeout, records
        #: What each node said that it is, in the order of their answers.
        self._claims: dict[int, str] = {}
        self._greeted: set[int] = set()
        self._greetings: dict[int, str | None] = {}
        #: Clients that were waited for in vain. They take part again once they are back.
        self._absent: set[str] = set()

    def ask(self, names: Sequence[str], request: Request, tensors: Weights) -> Iterator[Answer]:
        nodes = self._find(names)
        began = time.perf_counter()
        content = _wire.pack(request, tensors)
        content.update(self._records)
        sent = {name: self._push(content, node, MessageType.TRAIN) for name, node in nodes.items()}
        del content
        pushing = (time.perf_counter() - began) / max(len(sent), 1)
        deadline = time.monotonic() + self._timeout
        for name in names:
            if identity := sent.get(name):
                yield self._await(identity, deadline, pushing)
            else:
                reason = f"no node with client={name!r} in its node config is connected"
                yield Answer(Refusal("no_answer", reason).failure, delivered=False)

    def _push(self, content: RecordDict, node: int, kind: str) -> str | None:
        # A reply expires with its request, and may be fetched only after another's timeout.
        message = Message(content, node, kind, ttl=2 * self._timeout + 600)
        return next(iter(self._grid.push_messages([message])), None)

    def _await(self, identity: str, deadline: float, pushing: float) -> Answer:
        """Fetches this one reply; the others wait on the SuperLink and not in our memory."""
        while True:
            began = time.perf_counter()
            try:
                if message := self._pull(identity):
                    reply, tensors = _wire.unpack(_content(message), _wire.REPLIES)
                    return Answer(reply, tensors, pushing + time.perf_counter() - began)
                if time.monotonic() > deadline:
                    raise Refusal("no_answer", f"it did not answer in {self._timeout:g} s")
            except Refusal as refusal:
                return Answer(refusal.failure, seconds=pushing)
            time.sleep(_POLL_SECONDS)

    def _pull(self, identity: str) -> Message | None:
        try:
            return next(iter(self._grid.pull_messages([identity])), None)
        except (ValueError, TypeError, LookupError) as error:  # from Flower's own decoding
            raise Refusal("error", f"its message cannot be read: {error}") from None

    def _find(self, names: Sequence[str]) -> dict[str, int]:
        """The connected node of each name. Nodes get new ids when they restart, so ask each time."""
        began, told = time.monotonic(), False
        while True:
            online = set(self._grid.get_node_ids())
            for node in online - self._greeted:
                self._greeted.add(node)
                self._greetings[node] = self._push(RecordDict(), node, MessageType.QUERY)
            for node, identity in list(self._greetings.items()):
                if identity is None or node not in online:
                    self._greeted.remove(node)
                if node not in self._greeted or self._hear(node, identity or ""):
                    del self._greetings[node]
            nodes = {name: node for node, name in reversed(self._claims.items()) if node in online}
            missing, waited = set(names) - nodes.keys(), time.monotonic() - began
            hope = missing and (self._greetings or missing - self._absent)
            if not hope or waited > self._timeout:
                self._absent = (self._absent | missing) - nodes.keys()
                return {name: nodes[name] for name in names if name in nodes}
            if waited > _QUIET_SECONDS and not told:
                told = True
                warn(f"waiting up to {self._timeout:g} s for the clients {sorted(missing)!r:.500}")
            time.sleep(_POLL_SECONDS)

    def _hear(self, node: int, identity: str) -> bool:
        """Whether the greeting is over, with an answer or without."""
        try:
            if (message := self._pull(identity)) is None:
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
        if name in self._claims.values():
            warn(f"another Flower node is client {name!r}; it is used once the first is gone")
        self._claims[node] = name
        return True


def _content(message: Message) -> RecordDict:
    if message.has_error():
        kind: FailureKind = "no_answer" if message.error.code in _SILENCE else "error"
        raise Refusal(kind, f"Flower reports: {message.error.reason}")
    return message.content
