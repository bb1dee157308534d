"""A contract test for sinks: ``check_sink`` puts a sink through the faults that real runs have.

Each check writes a log and delivers it with the follower's own code, through crashes, repeats and
rewinds. The sink must end up holding what one uninterrupted delivery of that log gives it.
"""

import difflib
import inspect
import math
import pprint
import tempfile
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from tracker._bus import hooks_of, is_sink
from tracker._delivery.scripted_run import ScriptedRun
from tracker._shared.plugins import Plugin, build, installed
from tracker._shared.text import choices, describe
from tracker.errors import UsageError
from tracker.events import Unknown

__all__ = ["check_sink"]

_MOST_DIFFERENCES = 12
_SIMILAR_NAMES = ["a_b", "a b", "a@b", "a/b", "A_B", "a_b/", "x" * 300, "x" * 301]
_ODD_NAMES = ["acc@1 (top)", "a,b;'c\"\n", "损失 📉", "<b>[red]\x1b[0m", "=1+1", "a//b", "%s {0}"]


def check_sink(
    sink: str | Mapping[str, Mapping[str, Any]] | Callable[[], object],
    read: Callable[[Path], object],
    *,
    skip: Collection[str] = (),
) -> None:
    """Raises an ``AssertionError`` that explains each way in which the sink breaks its contract.

    Args:
        sink: An entry-point name, ``{name: options}``, or a function that builds a new sink.
        read: Given a run's folder, returns what the back end holds of that run, as plain data or
            text. Keep any duplicates. Leave out the run's id and folder, which differ between runs.
        skip: Checks to leave out, such as ``"rewind"`` for a sink that cannot take anything back.
    """
    __tracebackhide__ = True
    skip = [skip] if isinstance(skip, str) else skip
    for name in skip:
        if name not in _CHECKS:
            raise UsageError(f"there is no check named {name!r}; {choices(name, _CHECKS)}")
    make = _sink_factory(sink)
    if not is_sink(hooks_of(make())):
        raise UsageError("this plugin is a callback: it implements none of the sink hooks")
    failures = []
    for name, check in _CHECKS.items():
        if name in skip:
            continue
        with tempfile.TemporaryDirectory(prefix="tracker-contract-") as folder:
            if problem := _run_check(check, _Harness(Path(folder).resolve(), make, read)):
                failures.append(f"[{name}] {problem}")
        if failures and check is _basics:
            break  # the other checks would only repeat it
    if failures:
        raise AssertionError("the sink breaks its contract\n\n" + "\n\n".join(failures))


def _sink_factory(sink: Any) -> Callable[[], Plugin]:
    if callable(sink):
        return lambda: Plugin("sink", sink())
    named = {sink: {}} if isinstance(sink, str) else sink
    if not isinstance(named, Mapping) or len(named) != 1:
        raise UsageError(
            "each restart needs a new sink; give its name, {name: options}, its class, "
            "or a function that builds it"
        )
    [(name, options)] = named.items()
    points = installed()
    return lambda: build(name, options or {}, points)


class _CheckFailed(Exception):
    """Describes the wrong result that a check found."""


def _run_check(check: Callable[["_Harness"], None], harness: "_Harness") -> str:
    advice = inspect.getdoc(check)
    try:
        check(harness)
    except _CheckFailed as failure:
        return f"{advice}\n{failure}"
    except Exception as error:
        ours = str(Path(__file__).parent) + "/"
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
        place = "".join(traceback.format_list(theirs[:3]))
        if check is _basics:  # its advice is about what `read` returns
            advice = "This was one uninterrupted delivery of an ordinary run."
        return f"It raised {describe(error)}\n{place}{advice}"
    finally:
        for run in harness.runs:
            run.release()
    return ""


class _Harness:
    """Owns the runs of one check, and compares what the back end holds of them."""

    def __init__(
        self, folder: Path, make: Callable[[], Plugin], read: Callable[[Path], object]
    ) -> None:
        self.folder = folder
        self.runs: list[ScriptedRun] = []
        self._make = make
        self._read = read

    def run(self) -> ScriptedRun:
        folder = self.folder / str(len(self.runs)) / "runs" / "a run"
        self.runs.append(ScriptedRun(folder, self._make))
        return self.runs[-1]

    def contents(self, run: ScriptedRun) -> str:
        """Reads the back end as text, in which NaN equals itself and a difference can be shown."""
        found = self._read(run.dir)
        return found if isinstance(found, str) else pprint.pformat(found, width=96)

    def outcome(self, script: Callable[[ScriptedRun], object]) -> str:
        """Returns what the sink holds after one delivery of the run that ``script`` writes."""
        run = self.run()
        script(run)
        return self.contents(run.end().deliver())

    def compare(self, run: ScriptedRun) -> None:
        found = self.contents(run)
        _assert_same(self.contents(self.run().copy_of(run).deliver()), found)


def _assert_same(expected: str, found: str) -> None:
    if expected != found:
        lines = list(difflib.unified_diff(expected.splitlines(), found.splitlines(), n=0))[2:]
        shown = [f"  {line[:200]}" for line in lines if not line.startswith("@@")]
        more = ["  ..."] if len(shown) > _MOST_DIFFERENCES else []
        heading = "Against one uninterrupted delivery, it lacks (-) and has extra (+):"
        raise _CheckFailed("\n".join([heading, *shown[:_MOST_DIFFERENCES], *more]))


# The checks. A docstring is the advice that is shown when its check fails.


def _basics(harness: _Harness) -> None:
    """``read`` must give the same for two equal runs, and something else for a different one.
    Keep runs apart by ``context.run_id``, and leave ids, folders and the clock out of ``read``.
    """
    first = harness.outcome(lambda run: run.epochs(1, 2))
    _assert_same(first, harness.outcome(lambda run: run.epochs(1, 2)))
    if first == harness.outcome(lambda run: run.epochs(1, 2, shift=8)):
        raise _CheckFailed(
            f"Runs with different values both read as {first[:200]}: no check could fail."
        )


def _flush(harness: _Harness) -> None:
    """The process was killed after ``on_flush``, so ``on_close`` never came. The cursor had moved:
    these events will not come again. Write, commit or send everything in ``on_flush``.
    """
    run = harness.run().epochs(1, 2).end()
    harness.compare(run.deliver(crash=("before", "on_close")))


def _restart(harness: _Harness) -> None:
    """A new instance went on from the cursor, in mid-run and after an ``End``. Do not start afresh
    in ``on_open`` unless ``context.from_start``, and keep what you must remember in ``state_dict``.
    """
    run = harness.run().epochs(1).deliver().epochs(2).end("failed").deliver()
    harness.compare(run.resume().epochs(3).end().deliver())
    _goes_on_after(harness, lambda run: run.end("failed").resume())


def _crash(harness: _Harness) -> None:
    """The process died before the cursor was saved, so a new instance got the same events again.
    Make writes idempotent, by name, step and ``event.time``; or keep your output's size in
    ``state_dict`` and cut back to it in ``on_open``.
    """
    for moment in ("before", "after"):
        run = harness.run().epochs(1).deliver().epochs(2).deliver(crash=(moment, "on_flush"))
        harness.compare(run.drop_crashed_sink().epochs(3).end().deliver())


def _replay(harness: _Harness) -> None:
    """``tracker replay`` delivered the whole run again, twice. When ``context.from_start`` is true,
    discard your earlier output for this run, or make writes idempotent.
    """
    run = harness.run().epochs(1, 2).end().deliver()
    harness.compare(run.deliver(from_start=True).deliver(from_start=True))


def _rewind(harness: _Harness) -> None:
    """The run went back to an earlier step, which abandoned events that the sink had been given.
    In ``on_reset`` discard all that you hold of this run, and nothing of any other; it may be
    called twice. If your back end cannot take anything back, pass ``skip=["rewind"]``.
    """
    neighbour = harness.run().epochs(1).end().deliver()
    before = harness.contents(neighbour)
    run = harness.run().epochs(1, 2, 3).end("killed").deliver()
    run.resume(after_epoch=1).epochs(2, shift=8).end()
    run.deliver(crash=("after", "on_reset")).drop_crashed_sink()
    harness.compare(run.deliver())
    _assert_same(before, harness.contents(neighbour))


def _unknown_events(harness: _Harness) -> None:
    """Users and later releases add event types. Pick out those you know with ``isinstance``, not by
    their fields, and pass over the others.
    """
    fields = {"type": "contract.novel", "step": 2, "values": "text", "name": None, "path": 3}
    novel = Unknown.model_validate(fields)
    _goes_on_after(harness, lambda run: run.add(Unknown(type="contract.bare", step=2), novel))


def _non_finite(harness: _Harness) -> None:
    """NaN and infinity are values that runs really log. Store them, or stand-ins, and go on."""
    values = {"loss": math.nan, "high": math.inf, "low": -math.inf, "huge": 1e308, "zero": 0.0}
    _goes_on_after(harness, lambda run: run.epoch(2, values))


def _odd_names(harness: _Harness) -> None:
    """A name is any text. Map it to what your back end takes so that different names stay
    different, for example with ``urllib.parse.quote``, and never use it as a path as it is.
    """
    _goes_on_after(harness, lambda run: run.epoch(2, dict.fromkeys(_ODD_NAMES, 0.5)))

    def holding(name: str) -> str:
        return harness.outcome(lambda run: run.epochs(1).epoch(2, {name: 0.5}))

    holding("../../escaped")
    if strays := [*harness.folder.glob("*/escaped*"), *harness.folder.glob("*/runs/escaped*")]:
        raise _CheckFailed(
            f"The name '../../escaped' made {strays[0].name}, outside the run's folder."
        )
    if holding("first") == holding("second"):
        return  # it keeps only names of its own choosing
    seen: dict[str, str] = {}
    for name in _SIMILAR_NAMES:
        if (other := seen.setdefault(holding(name), name)) != name:
            raise _CheckFailed(f"It cannot tell {_brief(other)} from {_brief(name)}.")


def _goes_on_after(harness: _Harness, disturbance: Callable[[ScriptedRun], ScriptedRun]) -> None:
    one = harness.outcome(lambda run: disturbance(run.epochs(1)).epochs(3, shift=-8))
    if one == harness.outcome(lambda run: disturbance(run.epochs(1)).epochs(3, shift=8)):
        raise _CheckFailed("The values that came afterwards did not arrive.")


def _brief(name: str) -> str:
    return repr(name) if len(name) < 40 else f"a name of {len(name)} characters"


_CHECKS: dict[str, Callable[[_Harness], None]] = {
    check.__name__.lstrip("_"): check
    for check in (
        *(_basics, _flush, _restart, _crash, _replay, _rewind),
        *(_unknown_events, _non_finite, _odd_names),
    )
}
