"""The server's side of one round, plain or secure, over any transport."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tracker.training.federated import _masks
from tracker.training.federated._ledger import Ledger
from tracker.training.federated._messages import (
    Answer,
    Exchange,
    Failure,
    Key,
    KeyRequest,
    Pad,
    Refusal,
    Request,
    TrainRequest,
    Transport,
    UnlockRequest,
    Update,
    Weights,
)
from tracker.training.federated._rules import Rule, weighted_mean
from tracker.training.federated._settings import Options
from tracker.training.federated._weights import check_layout, layout_of, max_magnitude, size_of

_Reply = TypeVar("_Reply", Key, Update, Pad)
_Item = TypeVar("_Item")


class Round:
    """Owns one round. After ``run``, ``ledger`` lists the clients and ``means`` holds the values."""

    def __init__(
        self,
        transport: Transport,
        options: Options,
        request: TrainRequest,
        weights: Weights,
        clock: Callable[[], float],
    ) -> None:
        self._transport, self._options, self._clock = transport, options, clock
        self._request, self._weights = request, weights
        fixed = set(request.fixed)
        #: The global weights that are averaged.
        self.current = {name: each for name, each in weights.items() if name not in fixed}
        self._layout = layout_of(self.current)
        self.ledger = Ledger(transport.remote)
        self.means: dict[str, float] = {}
        #: ``fewest`` is the method's minimum of updates, and ``needed`` takes in ``min_clients`` too.
        self.fewest = 2 if options.secure else 1
        self.needed = max(options.min_clients, self.fewest)

    def run(self, names: Sequence[str], rule: Rule | None) -> Weights | None:
        """Returns the next global weights, or None if too few clients gave an update."""
        updates = self._secure_mean(names) if self._options.secure else self._plain_updates(names)
        first = [next(updates, None)]
        result = None
        if first[0] and self._options.secure and rule is None:
            result = first[0][0]
        elif first[0]:
            result = self._apply(rule or weighted_mean, first, updates)
        if len(self.ledger.updates) < self.needed:
            self.ledger.updates.clear()
            self.means.clear()
            return None
        return result

    def _apply(
        self,
        rule: Rule,
        first: list[tuple[Weights, float] | None],
        rest: Iterator[tuple[Weights, float]],
    ) -> Weights:
        """Calls the rule. Clients train while it reads the stream, so that time is not counted."""
        waited = 0.0

        def stream() -> Iterator[tuple[Weights, float]]:
            nonlocal waited
            while update := first.pop():  # a list, so that nothing here holds on to an update
                yield update
                del update
                began = self._clock()
                first.append(next(rest, None))
                waited += self._clock() - began

        began = self._clock()
        result = rule(self.current, stream())
        self.ledger.shared_seconds += self._clock() - began - waited
        for _ in rest:  # a rule that stops early must not leave clients unaccounted for
            pass
        return result

    def _ask(
        self,
        names: Sequence[str],
        request: Request,
        expected: type[_Reply],
        accept: Callable[[str, _Reply, Weights], _Item],
    ) -> Iterator[_Item]:
        """Yields what ``accept`` returns for each valid answer, and records the others as failures."""
        tensors = self._weights if isinstance(request, TrainRequest) else {}
        size, answers = size_of(tensors), self._transport.ask(names, request, tensors)
        for name in names:
            answer: Answer = next(answers)
            self.ledger.answered(name, answer, size)
            began, items = self._clock(), []
            try:
                if isinstance(answer.reply, Failure):
                    raise Refusal(answer.reply.kind, answer.reply.reason)
                if not isinstance(answer.reply, expected):
                    raise Refusal("error", f"it answered {request.type!r} with something else")
                items.append(accept(name, answer.reply, answer.tensors))
            except Refusal as refusal:
                self.ledger.failures[name] = refusal.failure
            self.ledger.charge(name, self._clock() - began)
            del answer
            while items:
                yield items.pop()

    def _weight(self, update: Update) -> float:
        return float(update.examples) if self._options.weighting == "examples" else 1.0

    def _plain_updates(self, names: Sequence[str]) -> Iterator[tuple[Weights, float]]:
        def accept(name: str, update: Update, tensors: Weights) -> tuple[Weights, float]:
            check_layout(layout_of(tensors), self._layout)
            for key, tensor in tensors.items():
                max_magnitude(key, tensor)
            self.ledger.updates[name] = update
            return tensors, self._weight(update)

        yield from self._ask(names, self._request, Update, accept)
        totals: Counter[str] = Counter()
        weights: Counter[str] = Counter()
        for update in self.ledger.updates.values():
            means = {key: pair for key, pair in update.means.items() if pair[1] > 0}
            totals.update({key: mean * weight for key, (mean, weight) in means.items()})
            weights.update({key: weight for key, (_, weight) in means.items()})
        self.means = {key: totals[key] / weights[key] for key in totals}

    def _secure_mean(self, names: Sequence[str]) -> Iterator[tuple[Weights, float]]:
        """Yields the mean as the only update. Each retry has fewer clients, so the loop ends."""
        while len(names) >= self.needed:
            identity = _masks.fresh_secret()
            keys = self._collect_keys(names, identity)
            if len(keys) < self.needed:
                return
            exchange = Exchange(
                id=identity,
                keys=[each.key for each in keys.values()],
                examples=min(2**48, sum(each.examples for each in keys.values())),
            )
            total, updates = self._collect_uploads(keys, exchange)
            names = list(updates)
            if len(updates) < len(keys):
                del total
                continue
            # From here on the sum may be opened, so there is no redo: two sums would give one away.
            if lock := self._collect_lock(updates, identity):
                began = self._clock()
                mean, self.means = total.reveal(lock, self._options.precision)
                self.ledger.shared_seconds += self._clock() - began
                self.ledger.updates = updates
                for name in updates:
                    self.ledger.failures.pop(name, None)  # its update counts, whoever unlocked
                yield mean, sum(map(self._weight, updates.values()))
            return

    def _collect_keys(self, names: Sequence[str], exchange: bytes) -> dict[str, Key]:
        seen: set[bytes] = set()

        def accept(name: str, key: Key, _: Weights) -> tuple[str, Key]:
            _masks.check_key(key.key)
            if key.key in seen:
                raise Refusal("error", "it sent another client's public key")
            seen.add(key.key)
            return name, key

        return dict(self._ask(names, KeyRequest(exchange=exchange), Key, accept))

    def _collect_uploads(
        self, keys: dict[str, Key], exchange: Exchange
    ) -> tuple[_masks.MaskedSum, dict[str, Update]]:
        names, total = list(keys), _masks.MaskedSum(self._layout)

        def accept(name: str, update: Update, tensors: Weights) -> tuple[str, Update]:
            check_layout(layout_of(tensors), {"masked": ((total.size,), "int64")})
            if update.examples != keys[name].examples:
                raise Refusal("error", "its number of examples changed during the round")
            if name == names[0] and (len(update.seals) != len(names) or update.digest is None):
                raise Refusal("error", "it did not seal the sum for every client")
            total.add(tensors["masked"], update.masked_means)
            return name, update

        request = self._request.model_copy(update={"exchange": exchange})
        return total, dict(self._ask(names, request, Update, accept))

    def _collect_lock(self, updates: dict[str, Update], exchange: bytes) -> bytes | None:
        """Asks the first client to unlock the sum, and the others only if that fails."""
        names = list(updates)
        first_update = updates[names[0]]
        seals = dict(zip(names, first_update.seals, strict=True))

        def accept(name: str, reply: Pad, _: Weights) -> bytes:
            return _masks.open_lock(seals[name], reply.pad, first_update.digest or b"")

        for group in (names[:1], names[1:]):
            if lock := next(self._ask(group, UnlockRequest(exchange=exchange), Pad, accept), None):
                return lock
        return None
