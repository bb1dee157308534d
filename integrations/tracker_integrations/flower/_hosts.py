"""What the server and a node each build from the config, to run ``federate``'s own code."""

import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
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
from tracker.training.federated._client import Client
from tracker.training.federated._messages import Refusal
from tracker.training.federated._server import serve
from tracker.training.federated._settings import Federation
from tracker.training.federated._splits import split_for_clients
from tracker_integrations.flower import _wire
from tracker_integrations.flower._transport import FlowerTransport

_HOUR = 3600.0
#: The classes as the server knows them. A site may lack some, and its model must not.
_TASK = "task"
_MEMORY = "tracker.memory"


def serve_config(grid: Grid, config: Path, overrides: Sequence[str], resume: bool) -> None:
    experiment = load(config, overrides)
    section, data = _section(experiment), experiment.data()
    model = experiment.model(data)
    task = ConfigRecord({"classes": output_count(data) or 0, "names": data.class_names or []})
    transport = FlowerTransport(grid, section.names, section.timeout or _HOUR, {_TASK: task})
    if experiment.recipe.test_drive:
        warn("the server has no training data, so there is no test drive")
    with experiment.start(data, resume=resume or "auto") as run:
        recipe, rule = experiment.recipe, experiment.aggregate
        serve(run, model, transport, data.valid, recipe, section, test=data.test, rule=rule)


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
        held.enter_context(frozen(built, recipe.freeze))
        return built

    # A node's state stays on its host, and carries the key from one message's process to the next.
    kept = context.state.config_records.get(_MEMORY, ConfigRecord())
    memory = {key: value for key, value in kept.items() if isinstance(value, bytes)}
    index, private = section.names.index(name), not section.client_metrics
    client = Client(index, lambda: data().train, model, recipe, section, private, memory)
    with ExitStack() as held:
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
    """``chosen`` is the node config's ``data``, which only the node's operator can set."""
    section = _section(experiment)
    if isinstance(section.clients, int):
        if chosen is not None:  # in silence, the site would train on data that it did not choose
            raise Refusal(
                "error",
                "its node config sets data, but the config deals one dataset to numbered clients; "
                "list the clients by name",
            )
        whole = experiment.data()
        own = split_for_clients(section, whole.train, experiment.recipe.seed)[name]
        return Data(own, classes=output_count(whole), class_names=whole.class_names)
    if chosen is not None:
        experiment = load(config, overrides, client_paths={name: str(chosen)})
    return experiment.data(name)
