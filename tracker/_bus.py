"""Registering plugins with pluggy, and calling callbacks so that none can harm another."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pluggy

from tracker._shared.plugins import Plugin
from tracker._shared.text import choices, locate, warn
from tracker.errors import UsageError
from tracker.hooks import CallbackHooks, SinkHooks

Hook = Callable[..., Any]

CALLBACK_HOOKS = [name for name in vars(CallbackHooks) if name.startswith("on_")]
SINK_HOOKS = [name for name in vars(SinkHooks) if name.startswith("on_")]


def hooks_of(plugin: Plugin) -> dict[str, Hook]:
    """The plugin's checked hooks, each callable with all of its spec's arguments in order.

    pluggy's own call loop is not used: it skips every later plugin when one raises.
    """
    manager = pluggy.PluginManager("tracker")
    manager.add_hookspecs(CallbackHooks)
    manager.add_hookspecs(SinkHooks)
    try:
        manager.register(plugin.instance, plugin.name)
    except pluggy.PluginValidationError as error:
        problem = " ".join(str(error).split())
        raise UsageError(f"{problem}; tracker.hooks lists each hook's arguments") from None
    hooks = {}
    for caller in manager.get_hookcallers(plugin.instance) or []:
        implementation = caller.get_hookimpls()[0]
        if caller.spec is None:
            if implementation.optionalhook:
                continue
            cure = choices(caller.name, CALLBACK_HOOKS + SINK_HOOKS)
            raise UsageError(f"plugin {plugin.name!r} has an unknown hook {caller.name!r}; {cure}")
        if implementation.wrapper or implementation.hookwrapper:
            raise UsageError(
                f"plugin {plugin.name!r} wraps {caller.name}, but plugins are independent of each "
                "other; use a plain @tracker.hookimpl"
            )
        hooks[caller.name] = _positional(implementation.function, caller.spec.argnames)
    if not hooks:
        raise UsageError(
            f"plugin {plugin.name!r} implements no hook; mark its methods with @tracker.hookimpl"
        )
    return hooks


def _positional(function: Hook, offered: tuple[str, ...]) -> Hook:
    taken = tuple(name for name in inspect.signature(function).parameters if name in offered)
    if taken == offered:
        return function
    places = [(name, offered.index(name)) for name in taken]
    return lambda *arguments: function(**{name: arguments[place] for name, place in places})


def is_sink(hooks: Mapping[str, Hook]) -> bool:
    return any(name in hooks for name in SINK_HOOKS)


def is_callback(hooks: Mapping[str, Hook]) -> bool:
    return any(name in hooks for name in CALLBACK_HOOKS)


class Callbacks:
    def __init__(self, plugins: Iterable[Plugin]) -> None:
        found = [(plugin, hooks_of(plugin)) for plugin in plugins]
        self._plugins = [plugin for plugin, hooks in found if is_callback(hooks)]
        self._hooks = {
            name: [(plugin, hooks[name]) for plugin, hooks in found if name in hooks]
            for name in CALLBACK_HOOKS
        }

    @property
    def has_essential(self) -> bool:
        return any(getattr(plugin.instance, "essential", False) for plugin in self._plugins)

    def call(self, hook: str, *arguments: object) -> None:
        for plugin, function in self._hooks[hook]:
            try:
                function(*arguments)
            except Exception as error:
                self._fail(plugin, hook, error)

    def _fail(self, plugin: Plugin, hook: str, error: Exception) -> None:
        if getattr(plugin.instance, "essential", False):
            raise error
        warn(f"plugin {plugin.name!r} raised in {hook} and is switched off: {locate(error)}")
        self._plugins = [other for other in self._plugins if other is not plugin]
        for name, entries in self._hooks.items():
            self._hooks[name] = [entry for entry in entries if entry[0] is not plugin]

    def states(self, pack: Callable[[Any, str], Any]) -> dict[str, Any]:
        states = {}
        for plugin in self._plugins:
            try:
                if hasattr(plugin.instance, "state_dict"):
                    states[plugin.name] = pack(plugin.instance.state_dict(), plugin.name)
            except Exception as error:
                self._fail(plugin, "state_dict", error)
        return states

    def load_states(self, states: Mapping[str, Any]) -> None:
        for plugin in self._plugins:
            try:
                if plugin.name in states:
                    plugin.instance.load_state_dict(states[plugin.name])
            except Exception as error:
                self._fail(plugin, "load_state_dict", error)
