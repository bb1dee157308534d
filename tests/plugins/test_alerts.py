import math
import random
import threading
import time

import pytest

import tracker
from support.webhook import webhook
from tracker.errors import UsageError
from tracker.events import Alert
from tracker.plugin import Progress
from tracker_plugins.alerts import Alerts
from tracker_plugins.alerts._detectors import DataWait, Divergence

SECRET = "hooks/T0PS3CRET"


@pytest.fixture(autouse=True)
def no_webhook_of_the_users(monkeypatch):
    monkeypatch.delenv("TRACKER_WEBHOOK_URL", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def hook():
    with webhook(SECRET) as server:
        yield server


def alerts(folder):
    return [event for event in tracker.load(folder).events() if isinstance(event, Alert)]


def start(folder, *others, **options):
    return tracker.start(folder, plugins=[*others, {"alerts": options}])


def start_posting(folder, close_timeout=60.0, **options):
    """By default the end of the run waits long enough for the webhook on a loaded machine."""
    plugin = Alerts(Alerts.Options(**options), close_timeout=close_timeout)
    return tracker.start(folder, plugins=[plugin])


def test_a_healthy_run_has_only_its_end(run_dir):
    with start(run_dir) as run:
        for _ in run.steps(range(200)):
            run.log(loss=max(1 - run.step / 100, 0.0), other=math.nan)
        run.log(loss=math.nan, n=0)
    assert [(a.kind, a.level, a.message) for a in alerts(run_dir)] == [
        ("end", "info", "run finished")
    ]


def test_a_non_finite_loss_is_told_once_in_the_log_and_on_the_console(run_dir, capsys):
    with start(run_dir, "console") as run:
        for loss in run.steps([1.0, math.inf, math.nan, 1.0, math.nan, 1.0]):
            run.log(loss=loss)
    assert run.step == 6
    assert [(a.kind, a.level) for a in alerts(run_dir)] == [
        ("non_finite", "error"),
        ("end", "error"),
    ]
    assert capsys.readouterr().out.count("error at step 2: train loss was inf") == 1


def test_the_stop_is_taken_at_the_next_boundary(run_dir):
    with start(run_dir, stop_on_non_finite=True) as run:
        for _ in run.epochs(5):
            for _ in run.steps(range(4)):
                run.log(loss=math.nan if run.step == 6 else 1.0)
    assert run.step == 8
    assert alerts(run_dir)[-1].message == "run finished: train loss was nan at step 6"


@pytest.mark.parametrize(
    ("name", "options", "watched"),
    [
        *((name, {}, True) for name in ("train/loss", "train_loss_step", "Loss/val", "valLoss")),
        ("auc", {}, True),
        ("glossary", {}, False),
        ("lossless", {}, False),
        ("nll", {"metric": "nll"}, True),
        ("val_loss", {"metric": "nll"}, False),
    ],
)
def test_any_loss_or_the_goal_stops_a_plain_loop(run_dir, name, options, watched):
    with start(run_dir, stop_on_non_finite=True, **options) as run:
        run.set_goal("auc", "max")
        for value in (1.0, math.nan, 1.0, 1.0):
            run.log({"lr": 0.1, name: value})
            if run.stopped:
                break
    assert run.step == (2 if watched else 4)
    assert [a.message for a in alerts(run_dir)[:-1]] == [f"{name} was nan"] * watched


def test_the_goal_is_watched_inside_its_pass(run_dir):
    with start(run_dir) as run:
        run.set_goal("valid/auc", "max")
        for phase in ("train", "valid"):
            for _ in run.steps(range(2), phase):
                run.log(auc=math.nan)
    assert alerts(run_dir)[0].message == "valid auc was nan"


def test_divergence_follows_the_training_loss_under_a_usual_name(run_dir):
    with start(run_dir) as run:
        for value in [1.0] * 50 + [3.0] * 50:
            run.log(val_loss=9.0, train_loss_step=value)
    assert alerts(run_dir)[0].message == "train_loss_step has risen to 3 from a best of 1"


def divergences(values):
    detector = Divergence(2.0)
    return [step for step, value in enumerate(values, 1) if detector.add(value)]


def test_divergence_is_a_lasting_rise_and_not_noise():
    noise = random.Random(0)
    assert divergences([10.0] * 50 + [2.0] * 50 + [7.0] * 200) == [150]
    assert divergences([2.0] * 50 + [5.0] * 50 + [2.0] * 50 + [5.0] * 50) == [100, 200]
    assert divergences([-1.0] * 50 + [-4.0] * 50 + [-3.0] * 50 + [1.0] * 50) == [200]
    assert divergences([2.0] * 50 + [1e-4] * 50 + [1e-2] * 50) == []
    assert divergences([1.0] * 60 + [1e6] * 10 + [1.0] * 80) == []
    assert divergences(0.995**step * noise.lognormvariate(0, 1) for step in range(5000)) == []


@pytest.mark.parametrize("metric", ["nll", "train/nll"])
def test_divergence_is_judged_on_training_alone(run_dir, metric):
    with start(run_dir, metric=metric) as run:
        for phase, value in [("train", 1.0), ("valid", 9.0), ("train", 3.0)]:
            for _ in run.steps(range(50), phase=phase):
                run.log(nll=value)
    found = alerts(run_dir)[0]
    assert (found.kind, found.message) == ("divergence", "nll has risen to 3 from a best of 1")


def test_waiting_on_data_is_judged_over_a_period():
    detector = DataWait(0.5, period=60)
    waits = [0.5] * 60 + [0.75] * 120 + [0.0] * 60 + [1.0] * 60
    steps = (Progress("train", step_seconds=1.0, step_data_seconds=wait) for wait in waits)
    found = {n: text[:4] for n, step in enumerate(steps, 1) if (text := detector.add(step))}
    assert found == {120: "75% ", 300: "100%"}


def test_a_slow_loader_is_noticed(run_dir):
    with start(run_dir, period=0.1, data_wait=0.1) as run:
        for _ in run.steps(time.sleep(0.02) for _ in range(20)):
            pass
    assert alerts(run_dir)[0].kind == "data_wait"


def test_a_stall_reaches_the_webhook_while_it_lasts_and_names_the_line(run_dir, hook):
    with start_posting(run_dir, stall=0.2, period=1e-9, webhook=hook.url):
        deadline = time.monotonic() + 60
        while not any(__file__ in body["message"] for _, body in hook.received):
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert alerts(run_dir)[0].kind == "stall"
    assert "test_a_stall_reaches_the_webhook" in alerts(run_dir)[0].message


def test_the_webhook_gets_every_alert_and_its_url_is_kept_nowhere(run_dir, hook, monkeypatch):
    monkeypatch.setenv("TRACKER_WEBHOOK_URL", f" {hook.url}\n")
    hook.statuses = [503]
    with pytest.raises(ZeroDivisionError), start_posting(run_dir) as run:
        run.log(loss=1.0, step=3)
        run.emit(Alert(kind="mine", message="<!channel> & co"))
        raise ZeroDivisionError("boom")

    assert [(status, body["kind"]) for status, body in hook.received] == [
        (503, "mine"),
        (200, "mine"),
        (200, "end"),
    ]
    (_, mine), (_, end) = hook.received[1:]
    assert mine["text"] == "première run, step 3: &lt;!channel&gt; &amp; co"
    assert mine["content"] == "première run, step 3: <!channel> & co"
    assert mine["allowed_mentions"] == {"parse": []}
    assert (mine["message"], mine["run_id"]) == ("<!channel> & co", run.id)
    assert end["level"] == "error"
    assert end["message"].startswith("run failed: ZeroDivisionError")
    assert not [f for f in run_dir.rglob("*") if f.is_file() and SECRET.encode() in f.read_bytes()]


def test_your_own_alert_is_posted_whatever_its_kind(run_dir, hook):
    with start_posting(run_dir, webhook=hook.url) as run:
        run.log(loss=math.nan)
        run.emit(Alert(kind="non_finite", message="the gradient was nan"))
    messages = [body["message"] for _, body in hook.received]
    assert messages[:-1] == ["loss was nan", "the gradient was nan"]


def test_a_refusal_is_told_once_without_the_url(run_dir, hook, caplog):
    hook.statuses = [404, 404]
    with start_posting(run_dir, webhook=hook.url) as run:
        run.log(loss=math.nan)
    assert len(hook.received) == 2
    assert caplog.text.count("it answered 404") == 1
    assert SECRET not in caplog.text


def test_a_hung_webhook_holds_neither_training_nor_the_end(run_dir, hook, caplog):
    hook.open.clear()
    with start_posting(run_dir, close_timeout=0.1, webhook=hook.url) as run:
        run.log(loss=math.nan)
    assert hook.received == []
    assert tracker.load(run_dir).status == "finished"
    assert "did not answer in time" in caplog.text

    hook.open.set()
    for thread in threading.enumerate():
        if thread.name == "tracker-webhook":
            thread.join()


@pytest.mark.parametrize("url", [SECRET, f"ftp://127.0.0.1/{SECRET}", f"http://[{SECRET}"])
def test_a_bad_url_is_refused_at_the_start_without_repeating_it(run_dir, url):
    with pytest.raises(UsageError, match="webhook is not a URL") as refusal:
        start(run_dir, webhook=url)
    assert SECRET not in str(refusal.value)


def test_a_run_that_is_only_open_while_another_trains_does_not_hang(tmp_path):
    with start(tmp_path / "idle", stall=0.8) as idle, start(tmp_path / "busy") as busy:
        for _ in busy.steps(range(250)):
            time.sleep(0.01)
    assert [each.kind for each in alerts(idle.dir)] == ["end"]
