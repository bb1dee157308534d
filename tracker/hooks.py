"""The two hook specs. These docstrings are the plugin manual.

A plugin is a class whose methods are marked ``@tracker.hookimpl``. A method may leave out any
argument it does not need. The hooks it implements make it a callback, a sink or both.

Plugins are called in the order they were listed. ``tryfirst=True`` puts an implementation before the
others and ``trylast=True`` after them. With ``specname=`` a plugin may implement one hook several
times, and those methods are called in the order they were written. Wrappers are refused.

Any plugin may also have:

``Options``
    A subclass of ``tracker.plugin.Options``. A plugin enabled by name is built as
    ``cls(cls.Options(...))``, or as ``cls()`` if it has none. That happens in ``tracker.start``, so
    keep the module's imports and ``__init__`` light.
``state_dict()`` and ``load_state_dict(state)``
    A callback's state goes into checkpoints and is restored before ``on_run_start``. A sink's
    state is JSON, is stored with its cursor after each ``on_flush``, and is restored before
    ``on_open``. It comes from the run folder, so check it like any other input.
``essential = True``
    A callback's errors reach the training loop. Any other plugin that raises is reported once and
    switched off, and the run and the other plugins go on.
``saves_checkpoints = True``
    The callback calls ``boundary.save``, so the run sets memory aside before the first save.
``stall_seconds`` and ``stall_listener``
    The first is the shortest wait that is called a hang, or None for no such alert. The second is a
    function that can be pickled. Since the training process may be unable to run anything then,
    another process calls it, with the run's name, the run's id and the alert.
``destination``
    A string that tells apart the places a sink can deliver to, such as a server's address without
    its credentials. Each has its own cursor. Empty means the default place, in or beside the run.
    Without the attribute it is derived from the options that are not ``Portable``.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import pluggy

if TYPE_CHECKING:
    from collections.abc import Sequence

    from tracker.events import End, Event, Metrics
    from tracker.plugin import Boundary, Evaluation, Progress, SinkContext

__all__ = ["CallbackHooks", "SinkHooks", "hookimpl"]

#: This stands for ``tracker.Run``, which is built on this module and so cannot be imported here.
Run: TypeAlias = Any

hookimpl = pluggy.HookimplMarker("tracker")
_hookspec = pluggy.HookspecMarker("tracker")


class CallbackHooks:
    """Hooks that run in the training process, on every rank, in the order plugins were listed.

    They run on the thread that called the run, one at a time, and see plain numbers, never device
    tensors. Training waits for them: slow work and the network belong in a sink.
    """

    @_hookspec
    def on_run_start(self, run: Run) -> None:
        """The run is open and nothing is attached yet. The place to call ``run.decide_at``."""

    @_hookspec
    def on_log(self, run: Run, event: Metrics, phase: str | None) -> None:
        """The values of one ``run.log`` call are known; ``phase`` is None outside a pass.

        It fires in validation too, where the log keeps only the means. Values from a device arrive
        some steps late, in order: use ``event.step``, not ``run.step``. Decide in ``on_boundary``,
        where arrival times do not matter.
        """

    @_hookspec
    def on_record(self, run: Run, event: Event) -> None:
        """Any other event was recorded: the ``Start``, the config, a pass's means, an alert.

        The ``End`` goes to ``on_run_end``. An event that a background thread wrote, such as a
        ``Checkpoint``, arrives by the next boundary.
        """

    @_hookspec
    def on_batch(self, run: Run, progress: Progress) -> None:
        """``progress.batch`` is about to go to the loop's body, in a pass of any phase.

        With ``accumulate`` it fires for each batch of a step. Keep it as cheap as ``on_step``.
        """

    @_hookspec
    def on_step(self, run: Run, progress: Progress) -> None:
        """The loop's body has finished a step of a pass, of any phase.

        It fires very often: keep the usual case to a comparison or two, and read no device value.
        """

    @_hookspec
    def on_score(self, run: Run, evaluation: Evaluation) -> None:
        """A watched name was recorded on this rank, and checkpoints are being saved.

        The weights may change before the next boundary. Set ``evaluation.held`` to have a copy
        kept until then. The run waits for the device here if a score is still on it.
        """

    @_hookspec
    def on_report(self, run: Run, kind: str, report: dict[str, Any]) -> None:
        """A boundary of this ``kind`` is next, and every value logged so far is known.

        It fires on every rank. Put plain data into ``report`` under a key of your own, and rank 0
        gets it in ``boundary.reports``, with no exchange between ranks beyond the boundary's own.
        """

    @_hookspec
    def on_boundary(self, run: Run, boundary: Boundary) -> None:
        """A decision point, on rank 0 only, with every value logged so far known.

        It comes after each epoch, at the end of training, and between training steps: after a
        watched name was recorded, when asked for, and every ``decide_every`` steps. Call
        ``run.request_stop`` or ``boundary.save`` here, and all ranks follow at once.
        """

    @_hookspec
    def on_run_end(self, run: Run, event: End) -> None:
        """``event`` is about to end the log. Stop your threads; you may still emit events."""


class SinkHooks:
    """Hooks that are fed from the log, away from training: live, by ``replay`` and by ``sync``.

    A sink enabled by name runs in the follower process; one passed as an object runs on a thread.
    Either way it has a thread of its own and gets the surviving history in order, at least once:
    after a crash, what came since the last ``on_flush`` comes again.

    Raise ``tracker.plugin.Retry``, ``ConnectionError`` or ``TimeoutError`` from any hook to have
    the same call made again after a pause. Ignore event types you do not know.
    """

    @_hookspec
    def on_open(self, context: SinkContext) -> bool | None:
        """Called first. Import your back end here.

        Return True if your earlier output has gone missing, to get the history from its first event.
        """

    @_hookspec
    def on_event(self, event: Event) -> None:
        """One event. An ``End`` may be followed by the next attempt's ``Start``.

        When a process died without writing its ``End``, one with the status ``killed`` is supplied.
        What ``tracker.edit`` adds comes after the ``End``, with no ``Start`` or ``End`` of its own.
        """

    @_hookspec
    def on_events(self, events: Sequence[Event]) -> None:
        """The same as ``on_event``, for many events at once: as a rule, up to a few thousand."""

    @_hookspec
    def on_flush(self) -> None:
        """Make all that you were given safe. The cursor moves past it when this returns."""

    @_hookspec
    def on_reset(self) -> bool | None:
        """A rewind abandoned events that you were given. Discard everything you hold of this run.

        The surviving history then comes again from its first event. After a crash this may be
        called twice. Return False, or leave the hook out, to keep what you have and get only the
        new events.
        """

    @_hookspec
    def on_close(self) -> None:
        """Release what you hold. The run may not be over, and a killed process never gets here."""
