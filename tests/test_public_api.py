"""What programs may rely on is listed in golden/api.txt. A line that was released never goes."""

import ast
import inspect
import textwrap
from importlib import import_module
from pathlib import Path

import click
from pydantic import BaseModel

from tracker._cli import cli
from tracker._shared.plugins import installed

LISTED = Path(__file__).parent / "golden" / "api.txt"
MODULES = [
    "tracker",
    "tracker.checkpoints",
    "tracker.data",
    "tracker.errors",
    "tracker.events",
    "tracker.hooks",
    "tracker.plugin",
    "tracker.testing",
    "tracker.training",
    "tracker.training.federated",
    "tracker_integrations.accelerate",
    "tracker_integrations.flower",
    "tracker_integrations.lightning",
    "tracker_integrations.optuna",
    "tracker_integrations.tensorboard",
    "tracker_integrations.transformers",
    "tracker_integrations.wandb",
]


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.name != "self"]


def assigned_in_init(cls):
    """Instance attributes, which the class itself does not list."""
    try:
        source = textwrap.dedent(inspect.getsource(vars(cls)["__init__"]))
    except (KeyError, OSError, TypeError):
        return []  # it has none, or a generated one
    return [
        node.attr
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    ]


def members(cls):
    """Its own, and not those of a library's base class."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tracker")]
    names = [name for base in ours for name in (*vars(base), *inspect.get_annotations(base))]
    names += [name for base in ours for name in assigned_in_init(base)]
    fields = cls.model_fields if issubclass(cls, BaseModel) else ()
    return sorted(n for n in {*names, *fields} if not n.startswith(("_", "model_")))


def python_names():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path, arguments(item) if inspect.isfunction(item) else []
            if inspect.isclass(item):
                yield path, [f".{member}" for member in members(item)]
                if module.__name__.startswith(("tracker_integrations", "tracker.data")):
                    yield path, arguments(item)
                for member in members(item):
                    if inspect.isfunction(method := getattr(item, member, None)):
                        yield f"{path}.{member}", arguments(method)


def commands(group, path):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        options = [each for each in command.params if isinstance(each, click.Option)]
        yield f"{path} {name}", [flag for each in options for flag in each.opts]
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")


def plugins():
    for name, point in installed().items():
        if point.module.startswith(("tracker_plugins", "tracker.")):
            options = getattr(point.load(), "Options", None)
            yield f"plugin {name}", list(options.model_fields) if options else []


def surface():
    found = {}
    for owner, parts in (*python_names(), *commands(cli, "tracker"), *plugins()):
        found.setdefault(owner, {}).update(dict.fromkeys(parts))
    return [f"{owner}: {' '.join(parts)}".strip() for owner, parts in sorted(found.items())]


def test_the_public_api_is_the_listed_one():
    assert surface() == LISTED.read_text().splitlines(), (
        "add what is new to the list; remove nothing"
    )
