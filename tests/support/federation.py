"""Small models, clients and transports for the federated tests."""

from time import perf_counter

import torch
from torch import nn
from torch.utils.data import TensorDataset

import tracker
from tracker.training import Recipe, federate
from tracker.training.federated._client import Client, InProcess
from tracker.training.federated._server import serve
from tracker.training.federated._settings import Options

#: One full-batch step of plain gradient descent a round.
PLAIN_STEP = Recipe(epochs=1, batch_size=10_000, lr=0.1, optimizer="sgd", momentum=0, device="cpu")


def blobs(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (size,), generator=generator)
    return TensorDataset(torch.randn(size, 4, generator=generator) + labels[:, None], labels)


def hospitals(count):
    """Clients of unequal sizes."""
    return [blobs(4 + 3 * (index % 5), seed=index) for index in range(count)]


def network(*middle):
    torch.manual_seed(0)
    for layer in middle:
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def constant(value, size):
    return TensorDataset(torch.full((size,), float(value), dtype=torch.float64))


class Probe(nn.Module):
    """With ``imprint`` as its step, a client's loss and buffers become that client's constant."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.register_buffer("running_mean", torch.full((1,), -1.0))
        self.register_buffer("count", torch.tensor(-1))


def imprint(model, batch):
    value = batch[0].mean()
    model.running_mean.fill_(value)
    model.count.copy_(value.nan_to_num(0, 0, 0).clamp(-1e6, 1e6))
    return model.weight.sum() * 0 + value.detach()


IMPRINT = PLAIN_STEP.model_copy(update={"step": imprint})


class Broken(TensorDataset):
    def __getitem__(self, index):
        raise OSError("scan-of-jane-doe.png is gone")


def train(folder, model, clients, recipe=PLAIN_STEP, valid=None, plugins=(), **options):
    with tracker.start(folder, plugins=plugins, signals=False) as run:
        federate(run, model, clients, valid, recipe, **options)
    return tracker.load(folder)


def events(record, kind):
    return [event for event in record.events() if isinstance(event, kind)]


def flat(model):
    return torch.cat([each.double().flatten() for each in model.state_dict().values()])


class Tapped(InProcess):
    """Real clients, with all their answers kept. ``fault`` may put another answer in one's place."""

    def __init__(
        self,
        model,
        datasets,
        recipe=PLAIN_STEP,
        fault=None,
        remote=False,
        clock=perf_counter,
        **options,
    ):
        self.model, self.recipe, self.options = model, recipe, Options(**options)
        private = remote and not self.options.client_metrics
        super().__init__(
            {
                str(i): Client(
                    i, lambda d=data: d, lambda: model, recipe, self.options, private, clock=clock
                )
                for i, data in enumerate(datasets)
            }
        )
        self.remote, self.fault, self.heard, self.clock = remote, fault, [], clock

    def ask(self, names, request, tensors):
        for name, answer in zip(names, super().ask(names, request, tensors), strict=True):
            self.heard.append((name, request, answer))
            yield (self.fault and self.fault(name, request, answer)) or answer

    def serve(self, folder, rule=None):
        with tracker.start(folder, plugins=[], signals=False) as run:
            serve(
                run, self.model, self, None, self.recipe, self.options, rule=rule, clock=self.clock
            )
        return tracker.load(folder)

    def answers(self, kind):
        return [(name, r, answer) for name, r, answer in self.heard if r.type == kind]
