"""Checking a plugin's hooks with pluggy, and calling callbacks so that none can harm another."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import pluggy

from tracker._shared.plugins import Plugin
from tracker._shared.text import choices, locate, warn
from tracker.errors import UsageError
from tracker.hooks import CallbackHooks, SinkHooks

CALLBACK_HOOKS = [name for name in vars(CallbackHooks) if name.startswith("on_")]
SINK_HOOKS = [name for name in vars(SinkHooks) if name.startswith("on_")]


class Implementation(NamedTuple):
    #: It takes all the arguments of the hook's spec, in order.
    function: Callable[..., Any]
    #: This is -1 for ``tryfirst``, 1 for ``trylast`` and otherwise 0.
    order: int


def hooks_of(plugin: Plugin) -> dict[str, list[Implementation]]:
    """Returns the plugin's checked implementations of each hook, in the order to call them."""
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
        found = sorted(caller.get_hookimpls(), key=lambda each: (_order(each), _line(each)))
        if any(each.wrapper or each.hookwrapper for each in found):
            raise UsageError(
                f"plugin {plugin.name!r} wraps {caller.name}, but plugins are independent of each "
                "other; use a plain @tracker.hookimpl, with tryfirst or trylast for its order"
            )
        if spec := caller.spec:
            hooks[caller.name] = [
                Implementation(_positional(each.function, spec.argnames), _order(each))
                for each in found
            ]
        elif not all(each.optionalhook for each in found):
            advice = choices(caller.name, CALLBACK_HOOKS + SINK_HOOKS)
            raise UsageError(
                f"plugin {plugin.name!r} has an unknown hook {caller.name!r}; {advice}"
            )
    if not hooks:
        raise UsageError(
            f"plugin {plugin.name!r} implements no hook; mark its methods with @tracker.hookimpl"
        )
    return hooks


def _order(implementation: pluggy.HookImpl) -> int:
    return implementation.trylast - implementation.tryfirst


def _line(implementation: pluggy.HookImpl) -> int:
    code = getattr(inspect.unwrap(implementation.function), "__code__", None)
    return code.co_firstlineno if code else 0


def _positional(function: Callable[..., Any], offered: tuple[str, ...]) -> Callable[..., Any]:
    taken = tuple(name for name in inspect.signature(function).parameters if name in offered)
    if taken == offered:
        return function
    places = [(name, offered.index(name)) for name in taken]
    return lambda *arguments: function(**{name: arguments[place] for name, place in places})


def is_sink(hooks: Mapping[str, object]) -> bool:
    return any(name in hooks for name in SINK_HOOKS)


class Dispatcher:
    """Owns the list of callbacks, from which one that raises is removed.

    pluggy's own call loop is not used, because it skips every later plugin when one raises.
    """

    def __init__(self, plugins: Iterable[Plugin]) -> None:
        found = [(plugin, hooks_of(plugin)) for plugin in plugins]
        self._plugins = [plugin for plugin, hooks in found if hooks.keys() & CALLBACK_HOOKS]
        self._calls: dict[str, list[tuple[Plugin, Callable[..., Any]]]] = {}
        for name in CALLBACK_HOOKS:
            pairs = [(plugin, each) for plugin, hooks in found for each in hooks.get(name, ())]
            pairs.sort(key=lambda pair: pair[1].order)
            self._calls[name] = [(plugin, each.function) for plugin, each in pairs]

    def bind(self, run: object) -> None:
        """Makes ``run`` the first argument of every hook."""
        for calls in self._calls.values():
            calls[:] = [(plugin, partial(function, run)) for plugin, function in calls]

    @property
    def saves_checkpoints(self) -> bool:
        return any(getattr(each, "saves_checkpoints", False) for each in self.instances)

    @property
    def instances(self) -> list[object]:
        return [each.instance for each in self._plugins]

    @property
    def stateful(self) -> list[object]:
        """The callbacks whose state a checkpoint holds."""
        return [each for each in self.instances if hasattr(each, "state_dict")]

    def implements(self, hook: str) -> bool:
        return bool(self._calls[hook])

    def call(self, hook: str, *arguments: object) -> None:
        failed: tuple[Plugin, ...] = ()
        for plugin, function in self._calls[hook]:
            if failed and any(each is plugin for each in failed):
                continue  # it is a second implementation in a plugin that has just raised
            try:
                function(*arguments)
            except Exception as error:
                failed += (plugin,)
                self._fail(plugin, hook, error)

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

    def _fail(self, plugin: Plugin, hook: str, error: Exception) -> None:
        if getattr(plugin.instance, "essential", False):
            raise error
        warn(f"plugin {plugin.name!r} raised in {hook} and is switched off: {locate(error)}")
        self._plugins = [other for other in self._plugins if other is not plugin]
        for name, calls in self._calls.items():
            self._calls[name] = [call for call in calls if call[0] is not plugin]
