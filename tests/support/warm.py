"""Which of the Python commands that the tests start are forked, and from a server with what loaded.

Importing torch takes seconds, and the tests start hundreds of programs. So a program that would
import torch is forked from a server that has, and so are the programs that it starts, such as
torchrun's ranks. Other programs that use tracker come from a server without torch, unless the test
needs a library such as MLflow, which is imported only once, on top of torch. The rest get a new
interpreter, as do a script that looks at ``sys.modules`` and all those of a test marked ``cold``.
"""

import os
import re
import sys
from pathlib import Path

from support import forking

_CORE = (
    *("click", "rich.console", "rich.table", "tracker._delivery.__main__", "tracker._run.open"),
    *("tracker_plugins.console", "tracker_plugins.stats", "google.protobuf.descriptor_pb2"),
)
_TORCH = (
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.run",
    "tracker.training._fit",
    "tracker.training._config",
)
_FLOWER = ("flwr.superlink.cli", "flwr.supernode.cli", "flwr.supercore.cli")
_MLFLOW = ("mlflow", "mlflow.store.tracking.sqlalchemy_store")
_OPTUNA = ("tracker_integrations.optuna", "optuna.storages._rdb.models", "alembic.command")
#: By the name of the fixture that gives the server.
_CLIENTS = {"mlflow_uri": _MLFLOW, "endpoint": ("s3fs",), "storage": _OPTUNA}
_NEEDS_TRACKER = r"\b(import (\w+, )*|from )(tracker|mlflow)\b"
_NEEDS_TORCH = r"\b(import (\w+, )*|from )torch\b|^from multiprocessing.spawn "
#: The sink sets these before it imports MLflow.
_QUIET_MLFLOW = {"MLFLOW_LOGGING_LEVEL": "CRITICAL", "MLFLOW_DISABLE_AGENT_HINT": "true"}

_environment = {}
_servers = {}
_test = None


def install():
    if sys.platform == "linux":
        _environment.update(os.environ)
        forking.intercept(_choose)


def begin(test):
    global _test
    _test = test


def clients():
    """The libraries for the servers that the running test uses, which its followers will import."""
    if not _environment or _test is None or _test.get_closest_marker("cold"):
        return []
    return [modules for fixture, modules in _CLIENTS.items() if fixture in _test.fixturenames]


def _choose(command):
    if _test is None or _test.get_closest_marker("cold"):
        return None
    name, arguments, source = _program(*command.words)
    marked = [mark.args for mark in _test.iter_markers("preload")]
    if source.startswith("from multiprocessing.resource_tracker"):
        return None
    if source.startswith("from multiprocessing.forkserver"):  # that of `processes.launch`
        return _server(_CORE, _TORCH)
    if source.startswith("from multiprocessing.spawn") and clients():
        command.group = None  # a job of `processes.launch`, whose own server must be in its session
    command.launcher = name != "tracker._delivery"
    if name.startswith("flower-"):
        # Flower reads its settings as it is imported. Only `flwr` itself does so with its home.
        names = (name for name in command.environment if re.match("FLWR_(?!HOME)", name))
        return _server(_CORE, _TORCH, _FLOWER, **{n: command.environment[n] for n in names})
    ours = name in ("tracker", "tracker._delivery")
    launches = {"--nproc", "--restarts"} & {*arguments}
    if ours and ({"train", "demo", "verify", "redo"} & {*arguments[:1]} or launches):
        return _server(_CORE, _TORCH, *marked, *clients())
    if not ours and (marked or re.search(_NEEDS_TORCH, source)):
        return _server(_CORE, _TORCH, *marked, *clients())
    if ours or (re.search(_NEEDS_TRACKER, source) and "sys.modules" not in source):
        return _server(_CORE, _TORCH, *clients()) if clients() else _server(_CORE)
    return None


def _program(first, *rest):
    """Its name, its arguments and its source."""
    if first == "-m":
        return rest[0], list(rest[1:]), f"import {rest[0]}"
    if first == "-c":
        return first, list(rest[1:]), rest[0]
    return Path(first).name, list(rest), Path(first).read_text() if os.path.isfile(first) else ""


def _server(*layers, **variables):
    """The server that has imported each of these lists of modules, the last with these variables."""
    layers = tuple(filter(None, layers))
    variables = _QUIET_MLFLOW if layers[-1:] == (_MLFLOW,) else variables
    key = (layers, *variables.items())
    if key not in _servers:
        _servers[key] = (
            _server(*layers[:-1]).importing(layers[-1], variables)
            if layers
            else forking.Server.new(_environment)
        )
    return _servers[key]
