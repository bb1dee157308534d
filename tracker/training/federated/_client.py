"""A client's side of a round. The same code answers in the server's process and on a Flower node."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch import nn

from tracker.training._devices import choose_device, seed_all
from tracker.training._loaders import Batches
from tracker.training._recipe import Recipe
from tracker.training.federated import _masks, _weights
from tracker.training.federated._local import LocalTraining
from tracker.training.federated._messages import (
    Answer,
    Key,
    KeyRequest,
    Pad,
    Refusal,
    Request,
    Spent,
    TrainRequest,
    UnlockRequest,
    Update,
    Weights,
)
from tracker.training.federated._settings import Options


@dataclass
class Client:
    """Answers the server's requests. It owns its data, and the secrets of one secure exchange."""

    #: Its index among the run's clients, which seeds its order of samples and its random draws.
    index: int
    data: Callable[[], Any]
    #: A model to train in. Clients in one process take turns with the same one.
    model: Callable[[], nn.Module]
    recipe: Recipe
    options: Options
    #: Whether it keeps its own means and the text of its errors from the server.
    private: bool
    #: Its only state between messages: a secure exchange's id, with its key and later its pad.
    memory: dict[str, bytes] = field(default_factory=dict)
    clock: Callable[[], float] = perf_counter

    def answer(self, request: Request, tensors: Weights) -> Answer:
        try:
            match request:
                case KeyRequest():
                    return Answer(self._make_key(request))
                case TrainRequest():
                    return self._train(request, tensors)
                case UnlockRequest():
                    return Answer(Pad(pad=self._take_secret("pad", request.exchange)))
        except Refusal as refusal:
            return Answer(refusal.failure)
        except Exception as error:
            # An error may quote a patient's file name or a value.
            text = "; the node's log has the rest" if self.private else f": {error}"
            return Answer(Refusal("error", type(error).__name__ + text).failure, error=error)

    def _dataset(self) -> Any:
        if not len(dataset := self.data()):
            raise Refusal("empty", "it has no examples")
        if self.recipe.drop_last and len(dataset) < self.recipe.batch_size:
            raise Refusal("empty", "it has less than one batch, and drop_last is on")
        return dataset

    def _make_key(self, request: KeyRequest) -> Key:
        # This forgets the exchange before, which can then never be opened.
        self.memory = {"exchange": request.exchange, "key": _masks.fresh_secret()}
        return Key(key=_masks.public_key(self.memory["key"]), examples=len(self._dataset()))

    def _take_secret(self, what: str, exchange: bytes) -> bytes:
        """Returns a secret once only, since two uploads under one mask would reveal their difference."""
        if self.memory.get("exchange") != exchange or what not in self.memory:
            raise Refusal("error", f"it holds no {what} for this exchange")
        return self.memory.pop(what)

    def _train(self, request: TrainRequest, tensors: Weights) -> Answer:
        options, exchange = self.options, request.exchange
        deadline = self.clock() + (options.timeout or math.inf)
        if options.secure and exchange is None:
            raise Refusal("error", "its config is secure, and it was asked for a plain update")
        key = self._take_secret("key", exchange.id) if exchange else b""
        dataset, model = self._dataset(), self.model()
        device = choose_device(self.recipe, model)

        began = self.clock()
        own = _weights.layout_of(_weights.tensors_of(model))
        _weights.check_layout(own, _weights.layout_of(tensors))
        _weights.load(model.to(device), tensors)
        receiving = self.clock() - began

        seed_all(self.recipe.seed, self.index, request.round, 1)
        training = LocalTraining(model, self.recipe, device, options.proximal, self.clock)
        batches = Batches(dataset, self.recipe, stream=self.index)
        done = (request.round - 1) * options.local_epochs
        epochs = range(done + 1, done + options.local_epochs + 1)
        began = self.clock()  # only now: the first optimizer of a process imports for seconds
        for _ in training.updates(batches, epochs, request.multiplier):
            if self.clock() > deadline:
                raise Refusal("no_answer", f"it was still training after {options.timeout:g} s")
        means, copying = training.means(), training.copy_seconds()
        compute = max(0.0, self.clock() - began - copying)
        del training
        model.zero_grad()

        began = self.clock()
        trained: Weights = _weights.copy_of(model, but=set(request.fixed))
        update = Update(examples=len(dataset), means=means)
        if exchange:
            equal = options.weighting == "equal"
            share = 1 / len(exchange.keys) if equal else len(dataset) / exchange.examples
            upload = _masks.mask(key, exchange, trained, share, options.precision, means)
            self.memory["pad"], trained = upload.pad, {"masked": upload.words}
            update = Update(
                examples=len(dataset),
                means={} if self.private else means,
                masked_means=upload.means,
                seals=upload.seals,
                digest=upload.digest,
            )
        communication = receiving + self.clock() - began
        spent = Spent(compute=compute, copying=copying, communication=communication)
        return Answer(update.model_copy(update={"spent": spent}), trained)


class InProcess:
    """A transport that holds its clients in this process, where they answer one after another."""

    remote = False

    def __init__(self, clients: Mapping[str, Client]) -> None:
        self.names = list(clients)
        self.clients = clients

    def ask(self, names: Sequence[str], request: Request, tensors: Weights) -> Iterator[Answer]:
        for name in names:
            yield self.clients[name].answer(request, tensors)
