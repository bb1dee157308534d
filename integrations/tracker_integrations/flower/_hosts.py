"""Builds the server or a client from a config, so that Flower runs the code of ``federate``."""

import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from flwr.app import ConfigRecord, Context, RecordDict
from flwr.serverapp import Grid
from torch import nn

from tracker._shared.models import unwrap
from tracker.errors import UsageError
from tracker.plugin import warn
from tracker.training._blocks import frozen
from tracker.training._config import load
from tracker.training._config._datasets import Data, output_count
from tracker.training._config._experiment import Experiment
from tracker.training._config._guards import warn_if_diverged
from tracker.training._config._resuming import check_resume
from tracker.training.federated._client import Client
from tracker.training.federated._messages import Refusal
from tracker.training.federated._server import serve
from tracker.training.federated._settings import Federation
from tracker.training.federated._splits import split_for_clients
from tracker_integrations.flower import _wire
from tracker_integrations.flower._transport import FlowerTransport

_HOUR = 3600.0
#: The record with the server's classes. A site's data may lack some, but its model needs them all.
_TASK = "task"
_MEMORY = "tracker.memory"


def serve_config(
    grid: Grid, config: Path, overrides: Sequence[str], resume: bool, clock: object = time
) -> None:
    """Runs the server's rounds. ``clock`` has the ``time`` module's functions, and does the waits."""
    experiment = load(config, overrides)
    section, data = _section(experiment), experiment.data()
    model = experiment.model(data)
    task = ConfigRecord({"classes": output_count(data) or 0, "names": data.class_names or []})
    records = RecordDict({_TASK: task})
    transport = FlowerTransport(grid, section.names, section.timeout or _HOUR, records, clock)
    if experiment.recipe.test_drive:
        warn("the server has no training data, so there is no test drive")
    check = partial(check_resume, experiment, warn, resume or None, None)
    with experiment.start(data, check_config=check, resume=resume or "auto") as run:
        recipe, rule = experiment.recipe, experiment.aggregate
        serve(run, model, transport, data.valid, recipe, section, test=data.test, rule=rule)
    warn_if_diverged(experiment.dir)


def answer_config(
    content: RecordDict, context: Context, config: Path, overrides: Sequence[str], name: str
) -> RecordDict:
    overrides = [*overrides, "plugins=[]"]  # they are the server's, and need not be installed here
    experiment = load(config, overrides)
    section, recipe = _section(experiment), experiment.recipe
    task = content.config_records[_TASK]

    @cache
    def data() -> Data:
        own = _own_data(experiment, config, overrides, name, context.node_config.get("data"))
        if task["names"] and own.class_names and own.class_names != task["names"]:
            raise Refusal("shape", "its classes are not the server's, or are in another order")
        classes = task["classes"]
        assert isinstance(classes, int)
        return own._replace(classes=max(classes, output_count(own) or 0) or None)

    def model() -> nn.Module:
        built = unwrap(experiment.model(data()))
        cleanup.enter_context(frozen(built, recipe.freeze))
        return built

    # A node's state stays on its host, and carries the key from one message's process to the next.
    stored = context.state.config_records.get(_MEMORY, ConfigRecord())
    memory = {key: value for key, value in stored.items() if isinstance(value, bytes)}
    index, private = section.names.index(name), not section.client_metrics
    client = Client(index, lambda: data().train, model, recipe, section, private, memory=memory)
    with ExitStack() as cleanup:
        answer = client.answer(*_wire.unpack(content, _wire.REQUESTS))
    context.state[_MEMORY] = ConfigRecord(dict(client.memory))
    if answer.error:
        traceback.print_exception(answer.error)
    return _wire.pack(answer.reply, answer.tensors)


def _section(experiment: Experiment) -> Federation:
    if experiment.federated is None:
        raise UsageError("the config has no federated section; add one with its clients")
    return experiment.federated


def _own_data(
    experiment: Experiment, config: Path, overrides: Sequence[str], name: str, chosen: object
) -> Data:
    """Loads a client's data. ``chosen`` is the node config's ``data``, set by the node's operator."""
    section = _section(experiment)
    if isinstance(section.clients, int):
        if chosen is not None:  # otherwise the site would train on data that it did not choose
            raise Refusal(
                "error",
                "its node config sets data, but the config deals one dataset to numbered clients; "
                "list the clients by name",
            )
        dataset = experiment.data()
        own = split_for_clients(section, dataset.train, experiment.recipe.seed)[name]
        return Data(own, classes=output_count(dataset), class_names=dataset.class_names)
    if chosen is not None:
        experiment = load(config, overrides, client_paths={name: str(chosen)})
    return experiment.data(name)
