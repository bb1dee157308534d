import threading

import pytest
import torch

import tracker
from support.jobs import Crash, points
from support.processes import wait_for
from tracker import hookimpl
from tracker._bus import Dispatcher
from tracker._delivery.delivery import Delivery
from tracker._shared.plugins import Plugin, resolve
from tracker.errors import UsageError
from tracker.plugin import Retry


class Collector:
    def __init__(self):
        self.steps = []
        self.resets = 0

    @hookimpl
    def on_event(self, event):
        if event.type == "metrics":
            self.steps.append(event.step)


class Resettable(Collector):
    @hookimpl
    def on_reset(self):
        self.steps, self.resets = [], self.resets + 1


class Misspelt:
    @hookimpl
    def on_evnt(self, event):
        pass


class WrongArgument:
    @hookimpl
    def on_event(self, evt):
        pass


def log_three(run_dir, plugins, **options):
    with tracker.start(run_dir, plugins=plugins, **options) as run:
        for value in range(3):
            run.log(loss=value)


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        (["tensorbord"], "did you mean 'tensorboard'.*console.*stats"),
        ([{"early_stop": {"patients": 3}}], "did you mean 'patience'.*mode.*watch"),
        ([{"early_stop": {"mode": "up"}}], "'mode'.*'min' or 'max'"),
        ([{"early_stop": 3}], "its options as"),
        ([Collector], "pass an instance"),
        ([object()], "implements no hook"),
        ([Misspelt()], "did you mean 'on_event'"),
        ([WrongArgument()], "evt"),
    ],
)
def test_a_bad_plugin_fails_in_start_before_anything_is_made(run_dir, plugins, message):
    with pytest.raises(UsageError, match=message):
        tracker.start(run_dir, plugins=plugins)
    assert not run_dir.exists()


def test_the_environment_edits_the_list(monkeypatch):
    others = ["tensorboard", "stats", "checkpoint", "provenance", "system", "alerts"]
    assert [p.name for p in resolve(None)] == ["console", *others]
    monkeypatch.setenv("TRACKER_PLUGINS", " +Early_Stop, -console,+stats,-mlflow,")
    assert [p.name for p in resolve(None)] == [*others, "early_stop"]
    assert [p.name for p in resolve([])] == ["early_stop", "stats"]
    monkeypatch.setenv("TRACKER_PLUGINS", "-consol")
    with pytest.raises(UsageError, match=r"TRACKER_PLUGINS names 'consol'.*'console'"):
        resolve(None)


def test_a_plugin_that_raises_stops_neither_the_run_nor_the_others(run_dir, caplog):
    heard = []

    class BadCallback:
        @hookimpl
        def on_log(self):
            raise ValueError("callback trouble")

    class BadSink:
        @hookimpl
        def on_event(self):
            raise SystemExit("sink trouble")

    class Callback:
        @hookimpl
        def on_log(self, phase, event=None):
            heard.append((event.step, phase))

    log_three(run_dir, [Callback(), BadCallback(), BadSink(), sink := Collector(), Callback()])
    assert heard == [(step, None) for step in (1, 1, 2, 2, 3, 3)]
    assert sink.steps == [1, 2, 3]
    assert (caplog.text.count("callback trouble"), caplog.text.count("sink trouble")) == (1, 1)
    assert caplog.text.count(f"(at {__file__}:") == 2
    assert tracker.load(run_dir).status == "finished"


def test_a_hung_sink_holds_neither_the_loop_nor_other_sinks_nor_the_exit(run_dir, caplog):
    release = threading.Event()

    class Hung:
        @hookimpl
        def on_event(self):
            release.wait()

    with tracker.start(run_dir, plugins=[Hung(), sink := Collector()], deadline=0.3) as run:
        run.log(loss=1)
        wait_for(lambda: sink.steps)
    release.set()
    assert "'Hung' had not taken every event" in caplog.text
    assert points(run_dir) == {"loss": [(1, 1)]}


def test_a_sink_that_is_away_gets_the_same_event_again(run_dir, caplog):
    failures = [Retry("busy"), ConnectionError(), TimeoutError(), Retry("busy")]

    class Flaky(Collector):
        @hookimpl
        def on_event(self, event):
            if event.step == 2 and failures:
                raise failures.pop()
            super().on_event(event)

    log_three(run_dir, [sink := Flaky()])
    assert sink.steps == [1, 2, 3]
    assert caplog.text.count("is not available") == 1


@pytest.mark.parametrize(
    ("kind", "step", "steps", "resets"),
    [
        (Resettable, 3, [1, 2, 3, 4], 0),
        (Resettable, 1, [1, 2], 1),
        (Collector, 1, [1, 2, 3, 2], 0),
    ],
)
def test_a_sink_is_reset_only_if_it_was_given_abandoned_events(run_dir, kind, step, steps, resets):
    sink = kind()
    with pytest.raises(Crash), tracker.start(run_dir, plugins=[sink]) as run:
        for value in range(3):
            run.log(loss=value)
        raise Crash
    with tracker.start(run_dir, plugins=[sink], step=step) as run:
        run.log(loss=9)
    assert (sink.steps, sink.resets) == (steps, resets)


def test_a_sink_with_a_large_state_gets_fewer_and_larger_batches(tmp_path):
    class Counting(Collector):
        def __init__(self, ballast):
            super().__init__()
            self.ballast, self.flushes = ballast, 0

        def state_dict(self):
            return "x" * self.ballast

        @hookimpl
        def on_flush(self):
            self.flushes += 1

    with tracker.start(tmp_path, plugins=[]) as run:
        for _ in range(30):
            run.log({"x" * 100_000: 1})
    light, heavy = Counting(0), Counting(200_000)
    for sink in (light, heavy):
        Delivery(tmp_path, Plugin("counting", sink)).catch_up(from_start=True, timeout=0)
        assert sink.steps == list(range(1, 31))
    assert heavy.flushes * 2 < light.flushes


def test_events_that_were_seen_but_never_flushed_count_as_given(run_dir):
    class DiesBeforeFlush(Resettable):
        @hookimpl
        def on_flush(self):
            if 3 in self.steps:
                raise RuntimeError("killed here")

    log_three(run_dir, [sink := DiesBeforeFlush()])
    tracker.start(run_dir, plugins=[sink], step=1, resume=True).finish()
    assert (sink.steps, sink.resets) == ([1], 1)


def test_tryfirst_trylast_and_several_implementations_of_one_hook(run_dir):
    calls = []

    class Late:
        @hookimpl(trylast=True)
        def on_log(self):
            calls.append("last")

    class Twice:
        @hookimpl(specname="on_log")
        def written_first(self):
            calls.append("one")

        @hookimpl(specname="on_log")
        def also(self):
            calls.append("two")

        @hookimpl(specname="on_log", tryfirst=True)
        def eager(self):
            calls.append("first")

    class Plain:
        @hookimpl
        def on_log(self):
            calls.append("plain")

    with tracker.start(run_dir, plugins=[Late(), Plain(), Twice()]) as run:
        run.log(loss=1)
    assert calls == ["first", "plain", "one", "two", "last"]


def test_a_sink_may_implement_a_hook_twice_and_a_retry_repeats_only_one(run_dir):
    failures, second = [Retry("busy")], []

    class Twice(Collector):
        @hookimpl(specname="on_event")
        def also(self, event):
            if event.type == "metrics":
                if failures:
                    raise failures.pop()
                second.append(event.step)

    log_three(run_dir, [sink := Twice()])
    assert sink.steps == second == [1, 2, 3]


def test_a_plugin_that_raises_loses_all_its_implementations(run_dir, caplog):
    class Twice:
        @hookimpl(specname="on_log")
        def one(self):
            raise ValueError("first trouble")

        @hookimpl(specname="on_log")
        def two(self):
            raise ValueError("second trouble")

    log_three(run_dir, [Twice()])
    assert [record.getMessage().count("first trouble") for record in caplog.records] == [1]


def test_a_wrapper_is_refused_even_beside_a_plain_implementation(run_dir):
    class Wrapping:
        @hookimpl
        def on_log(self):
            pass

        @hookimpl(specname="on_log", wrapper=True)
        def around(self):
            return (yield)

    with pytest.raises(UsageError, match=r"wraps on_log.*tryfirst"):
        tracker.start(run_dir, plugins=[Wrapping()])


def test_essential_does_not_mean_that_a_plugin_saves_checkpoints():
    class Essential:
        essential = True

        @hookimpl
        def on_step(self):
            pass

    assert not Dispatcher(resolve([Essential()])).saves_checkpoints
    assert Dispatcher(resolve(["checkpoint"])).saves_checkpoints


def test_callbacks_hear_of_every_event_in_the_log(run_dir, tmp_path):
    heard = []

    class Listener:
        @hookimpl(specname="on_log")
        def logged(self, event):
            heard.append(event)

        @hookimpl(specname="on_record")
        def recorded(self, event):
            heard.append(event)

        @hookimpl
        def on_run_end(self, event):
            heard.append(event)

    with tracker.start(run_dir, config={"lr": 1}, plugins=["checkpoint", Listener()]) as run:
        run.attach(model=torch.nn.Linear(1, 1))
        for _ in run.epochs(2):
            for loss in run.steps([1.0]):
                run.log(loss=loss)
        run.log_artifact("/proc/self/mem")  # it cannot be read, so its event is lost
    written = list(tracker.load(run_dir).events())
    assert {"config", "alert", "checkpoint"} <= {event.type for event in written}
    assert sorted(each.type for each in heard) == sorted(each.type for each in written)
    assert [each.type for each in heard[:2]] == ["start", "config"]
