"""The ``plugins`` section."""

from importlib.metadata import entry_points
from typing import Any

from pydantic import BaseModel

from tracker import plugin
from tracker._shared.text import choices
from tracker.training._config._calls import blamed_on
from tracker.training._config._checking import checked, respell
from tracker.training._config._yaml import Node

DEFAULTS = ("console", "tensorboard", "stats", "checkpoint", "summaries", "plots")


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
    """The options of each plugin that is on, checked as ``tracker.start`` will, but with lines."""
    installed = {point.name: point for point in entry_points(group="tracker")}
    respell(node, installed)
    enabled = {}
    for name, options in node.value.items():
        if name not in installed:
            cure = choices(name, sorted(installed))
            if options.value not in (None, {}) and not isinstance(options.value, dict):
                cure = "if it is an option, indent it under its plugin; " + cure
            raise options.error(f"no plugin named {name!r:.80} is installed; {cure}")
        if options.value is False:
            continue
        if options.value is None or options.value is True:
            options.value = {}
        with blamed_on(options, f"plugin {name!r}"):
            cls = installed[name].load()
        model = getattr(cls, "Options", None)
        has_options = isinstance(model, type) and issubclass(model, BaseModel)
        settings = checked(options, model if has_options else plugin.Options, f"plugins.{name}")  # type: ignore[arg-type]
        if has_options:
            with blamed_on(options, f"plugin {name!r}"):
                cls(settings)
        enabled[name] = options.plain()
    return enabled
