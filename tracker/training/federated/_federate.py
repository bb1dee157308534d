"""``federate``: federated averaging with all the clients in this process."""

from collections.abc import Callable, Mapping, Sequence, Sized
from itertools import count
from typing import Any, Literal

from torch import nn

from tracker import Run
from tracker._shared.models import unwrap
from tracker.errors import UsageError
from tracker.training._blocks import frozen
from tracker.training._data import check_dataset
from tracker.training._devices import choose_device
from tracker.training._fit import check_arguments
from tracker.training._loaders import Batches
from tracker.training._recipe import Recipe
from tracker.training._snapshot import restoring
from tracker.training._tracing import test_drive
from tracker.training.federated._client import Client, InProcess
from tracker.training.federated._local import LocalTraining
from tracker.training.federated._rules import Rule
from tracker.training.federated._server import serve
from tracker.training.federated._settings import Options, check_name


def federate(
    run: Run,
    model: nn.Module,
    clients: Sequence[Any] | Mapping[str, Any],
    valid: Any = None,
    recipe: Recipe = Recipe(),  # noqa: B008 (it is frozen)
    *,
    rounds: int | None = None,
    local_epochs: int = 1,
    secure: bool = False,
    test: Any = None,
    clients_per_round: int | None = None,
    min_clients: int = 1,
    weighting: Literal["examples", "equal"] = "examples",
    proximal: float = 0.0,
    aggregate: Rule | None = None,
    precision: int = 32,
    timeout: float | None = None,
    client_metrics: bool = True,
) -> None:
    """Trains ``model`` by FedAvg over datasets, from wherever the run left off.

    A round is one step and one epoch. Afterwards the model is on the device, in eval mode, with the
    last global weights.

    Args:
        clients: A list of datasets, which are named "0", "1" and so on, or datasets by name.
        rounds: By default the recipe's epochs.
        secure: Sum the updates under masks. In one process this gives the cost and no privacy.
        test: Scored once at the end, with the best checkpoint's weights if there is one.
        clients_per_round: How many clients are drawn for each round; by default all.
        min_clients: A round with fewer updates raises ``ClientError``. With 0 it changes nothing.
        proximal: FedProx's mu.
        aggregate: A function of (current weights, stream of (weights, weight)) in place of the mean.
        precision: Bits after the point in secure mode.
        timeout: Seconds after which a client that is still training is left out.
        client_metrics: Whether each client's own means are recorded.
    """
    check_arguments(run, model, recipe)
    options = Options(
        rounds=rounds,
        local_epochs=local_epochs,
        secure=secure,
        clients_per_round=clients_per_round,
        min_clients=min_clients,
        weighting=weighting,
        proximal=proximal,
        precision=precision,
        timeout=timeout,
        client_metrics=client_metrics,
    )
    datasets = _named(clients)
    try:
        for name in datasets:
            check_name(name)
        options.check_against(len(datasets))
    except ValueError as error:
        raise UsageError(str(error)) from None
    for name, dataset in datasets.items():
        if not isinstance(dataset, Sized) or len(dataset):  # an empty one is named in each round
            check_dataset(f"client {name!r}", dataset)
    for name, dataset in {"valid": valid, "test": test}.items():
        if dataset is not None:
            check_dataset(name, dataset)

    recorded = {"clients": len(datasets), **options.model_dump()}
    if aggregate is not None:
        recorded["aggregate"] = getattr(aggregate, "__name__", type(aggregate).__name__)
    run.update_config({"recipe": recipe, "federated": recorded})
    in_process(run, model, datasets, valid, recipe, options, test=test, rule=aggregate)


def in_process(
    run: Run,
    model: nn.Module,
    datasets: Mapping[str, Any],
    valid: Any,
    recipe: Recipe,
    options: Options,
    *,
    test: Any,
    rule: Rule | None,
) -> None:
    model = unwrap(model)
    clients = {
        name: Client(index, _constant(dataset), _constant(model), recipe, options, private=False)
        for index, (name, dataset) in enumerate(datasets.items())
    }
    if recipe.test_drive and not run.resumed:
        _test_drive(run, model, max(datasets.values(), key=len), recipe)
    serve(run, model, InProcess(clients), valid, recipe, options, test=test, rule=rule)


def _named(clients: object) -> dict[str, Any]:
    if isinstance(clients, Mapping):
        return {str(k) if type(k) is int else k: each for k, each in clients.items()}
    if not isinstance(clients, list | tuple):
        raise UsageError(
            f"clients is a {type(clients).__name__}; give a list of datasets or a dict of them by "
            "name. tracker.training.federated.split_iid deals one dataset to several clients"
        )
    return {str(index): each for index, each in enumerate(clients)}


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _test_drive(run: Run, model: nn.Module, dataset: Any, recipe: Recipe) -> None:
    batches, device = Batches(dataset, recipe), choose_device(recipe, model)
    if batches.updates:
        with frozen(model.to(device), recipe.freeze), restoring([model]):
            updates = LocalTraining(model, recipe, device).updates(batches, count(1), 1.0)
            test_drive(run, lambda: next(updates), recipe.test_drive, device)
