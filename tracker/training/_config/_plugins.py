"""The ``plugins`` section."""

from typing import Any

from tracker import plugin
from tracker._shared.plugins import RECORDERS, build, installed, load_class, options_model
from tracker._shared.text import choices
from tracker.training._config._calls import reported_at
from tracker.training._config._checking import checked, normalise_keys
from tracker.training._config._yaml import Node

DEFAULTS = ("console", "tensorboard", "stats", "checkpoint", "summaries", "plots")


def defaults(where: str) -> Node:
    """Returns the section for a file that has none."""
    plugins: dict[str, dict[str, Any]] = {name: {} for name in DEFAULTS} | RECORDERS
    nodes = {
        name: Node({key: Node(value, where) for key, value in options.items()}, where)
        for name, options in plugins.items()
    }
    return Node(nodes, where)


def as_mapping(node: Node) -> None:
    """Rewrites a list of names and ``name: options`` as one mapping, which overrides can reach."""
    if isinstance(node.value, dict):
        return
    if isinstance(node.value, str):
        node.value = [Node(name.strip(), node.where) for name in node.value.split(",")]
    if not isinstance(node.value, list):
        raise node.error("plugins should be a list, such as [console, checkpoint]; [] means none")
    plugins: dict[str, Node] = {}
    for item in node.value:
        entries = {item.value: Node({}, item.where)} if isinstance(item.value, str) else item.value
        if not isinstance(entries, dict):
            raise item.error(f"plugins holds {item.plain()!r:.80}; give a name, or name: options")
        for name, options in entries.items():
            if name in plugins:
                raise options.error(
                    f"{name!r} is given twice, first at {plugins[name].where}; keep one"
                )
            plugins[name] = options
    node.value = plugins


def checked_plugins(node: Node) -> dict[str, dict[str, Any]]:
    """Checks plugins as ``tracker.start`` will, but with line numbers, and returns their options."""
    points = installed()
    normalise_keys(node, points)
    enabled = {}
    for name, options in node.value.items():
        if name not in points and not isinstance(options.value, dict | bool | None):
            raise options.error(
                f"no plugin named {name!r:.80} is installed; if it is an option, indent it under "
                f"its plugin; {choices(name, points)}"
            )
        if options.value is False and name in points:
            continue
        if options.value is None or options.value is True:
            options.value = {}
        with reported_at(options, f"plugin {name!r}"):
            model = options_model(load_class(name, points))
        checked(options, model or plugin.Options, f"plugins.{name}")
        with reported_at(options, f"plugin {name!r}"):
            enabled[name] = options.plain()
            build(name, enabled[name], points)
    return enabled
