"""``check_sink`` passes sound sinks, and names the fault of each kind of broken one."""

import json
import re

import pytest

import tracker
from support.tensorboard import scalars
from tracker import hookimpl
from tracker.errors import UsageError
from tracker.events import End, Metrics
from tracker.testing import check_sink


class Sound:
    """Appends lines to a file, and cuts it back to the size that it had at the last flush."""

    size = 0

    def state_dict(self):
        return {"size": self.size}

    def load_state_dict(self, state):
        self.size = state["size"]

    @hookimpl
    def on_open(self, context):
        self.context = context
        self.file = context.path("points").open("a")
        self.file.truncate(self.size_to_keep(context))

    def size_to_keep(self, context):
        return 0 if context.from_start else self.size

    @hookimpl
    def on_event(self, event):
        if self.wants(event):
            for name, value in event.values.items():
                self.file.write(self.line(name, event.step, value) + "\n")

    def wants(self, event):
        return isinstance(event, Metrics)

    def line(self, name, step, value):
        return json.dumps([name, step, value])

    @hookimpl
    def on_flush(self):
        self.file.flush()
        self.size = self.context.path("points").stat().st_size

    @hookimpl
    def on_reset(self):
        self.size = self.file.truncate(0)

    @hookimpl
    def on_close(self):
        self.file.close()


def points(run_dir):
    return (run_dir / "points").read_text()


class Buffers(Sound):
    @hookimpl
    def on_flush(self):
        self.size = 10**6

    def size_to_keep(self, context):
        return 0 if context.from_start else context.path("points").stat().st_size


class StartsAfresh(Sound):
    def size_to_keep(self, context):
        return 0


class KeepsTheUnsaved(Sound):
    def size_to_keep(self, context):
        return 0 if context.from_start else context.path("points").stat().st_size


class IgnoresReplay(Sound):
    def size_to_keep(self, context):
        return self.size


class IgnoresRewind(Sound):
    on_reset = None


class ResetsEveryRun(Sound):
    @hookimpl
    def on_reset(self):
        for path in self.context.dir.parents[2].glob("*/*/*/points"):
            path.write_text("")
        self.size = 0


class StopsAtTheFirstEnd(Sound):
    ended = False

    def wants(self, event):
        self.ended |= isinstance(event, End)
        return not self.ended and super().wants(event)


class GoesByFields(Sound):
    def wants(self, event):
        return event.type != "config" and hasattr(event, "values")


class RefusesNan(Sound):
    def line(self, name, step, value):
        return json.dumps([name, step, value], allow_nan=False)


class GivesUpAtNan(Sound):
    poisoned = False

    def line(self, name, step, value):
        self.poisoned |= value != value
        return "" if self.poisoned else super().line(name, step, value)


class MergesNames(Sound):
    def line(self, name, step, value):
        return super().line(re.sub(r"\W", "_", name), step, value)


class CutsNames(Sound):
    def line(self, name, step, value):
        return super().line(name[:250], step, value)


class UsesNamesAsPaths(Sound):
    def line(self, name, step, value):
        if name.startswith("../"):
            (self.context.dir / name).touch()
        return super().line(name, step, value)


class StateIsNotJson(Sound):
    def state_dict(self):
        return {"size": self.size, "file": self.file}


def failed_checks(sink, read=points, **options):
    with pytest.raises(AssertionError) as failure:
        check_sink(sink, read, **options)
    return set(re.findall(r"^\[(\w+)\] ", str(failure.value), re.M)), str(failure.value)


def test_a_sound_sink_passes():
    check_sink(Sound, points)


@pytest.mark.parametrize(
    ("sink", "checks", "lesson"),
    [
        (Buffers, {"flush"}, "Write, commit or send everything in ``on_flush``"),
        (StartsAfresh, {"restart", "crash"}, '-["loss", 1, 15.0]'),
        (KeepsTheUnsaved, {"crash"}, '+["loss", 4, 14.0]'),
        (IgnoresReplay, {"replay"}, "context.from_start"),
        (IgnoresRewind, {"rewind"}, '+["loss", 9, 13.0]'),
        (ResetsEveryRun, {"rewind"}, "nothing of any other"),
        (GoesByFields, {"unknown_events"}, "in on_event"),
        (RefusesNan, {"non_finite"}, "It raised ValueError"),
        (GivesUpAtNan, {"non_finite"}, "did not arrive"),
        (MergesNames, {"odd_names"}, "cannot tell 'a_b' from 'a b'"),
        (CutsNames, {"odd_names"}, "a name of 301 characters"),
        (UsesNamesAsPaths, {"odd_names"}, "outside the run's folder"),
        (StopsAtTheFirstEnd, {"restart"}, "after an ``End``"),
        (StateIsNotJson, {"basics"}, "serialize"),
    ],
)
def test_each_fault_fails_its_own_check(sink, checks, lesson):
    failed, message = failed_checks(sink)
    assert failed == checks, message
    assert lesson in message


def test_a_sinks_own_exception_comes_first_and_without_advice_on_read():
    class Mistyped(Sound):
        def wants(self, event):
            return event.valeus

    _, message = failed_checks(Mistyped)
    assert message.splitlines()[2].startswith("[basics] It raised AttributeError")
    assert "return event.valeus" in message
    assert "``read``" not in message


def test_a_reader_that_sees_nothing_cannot_pass():
    failed, message = failed_checks(Sound, lambda run_dir: [])
    assert failed == {"basics"}
    assert "no check could fail" in message


def test_a_reader_that_shows_the_id_is_told_so():
    failed, message = failed_checks(Sound, lambda run_dir: tracker.load(run_dir).id)
    assert failed == {"basics"}
    assert "leave ids" in message


def test_a_check_can_be_skipped():
    check_sink(IgnoresRewind, points, skip=["rewind"])


@pytest.mark.parametrize(
    ("sink", "skip", "message"),
    [
        (Sound, ["rewnd"], "did you mean 'rewind'"),
        (Sound(), [], "each restart needs a new sink"),
        ("early_stop", [], "is a callback"),
        ("tensorbored", [], "did you mean 'tensorboard'"),
    ],
)
def test_bad_arguments_name_the_cure(sink, skip, message):
    with pytest.raises(UsageError, match=message):
        check_sink(sink, points, skip=skip)


def test_the_tensorboard_sink_passes():
    check_sink("tensorboard", scalars)


def test_the_stats_sink_passes():
    check_sink("stats", lambda run_dir: (run_dir / "Stats").read_text())
