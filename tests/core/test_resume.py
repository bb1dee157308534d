"""A resumed run equals an uninterrupted one: weights, and every point of every curve."""

import contextlib
import itertools
import os

import pytest
import torch
from tqdm import tqdm

import tracker
from support.jobs import EVERY_STEP, Augmented, Crash, crash_at, points, train
from support.processes import cli
from tracker import events
from tracker.errors import CheckpointError, ResumeError


def inexact_alerts(run_dir):
    found = tracker.load(run_dir).events()
    return [e.message for e in found if isinstance(e, events.Alert) and e.kind == "inexact_resume"]


def outline(run_dir):
    kinds = (events.PassEnd, events.EpochEnd)
    found = (event for event in tracker.load(run_dir).events() if isinstance(event, kinds))
    return [(e.type, e.step, e.epoch, getattr(e, "steps", None)) for e in found]


def crash(run_dir, step, place="step", **options):
    with pytest.raises(Crash):
        train(run_dir, during=crash_at(step, place), **options)


def assert_exact(tmp_path, crashes, **options):
    expected = train(tmp_path / "whole", **options)
    for step, place in crashes:
        crash(tmp_path / "cut", step, place, **options)
    assert train(tmp_path / "cut", **options) == expected
    assert points(tmp_path / "cut") == points(tmp_path / "whole")
    assert outline(tmp_path / "cut") == outline(tmp_path / "whole")
    assert tracker.load(tmp_path / "cut").best.step == tracker.load(tmp_path / "whole").best.step
    assert not inexact_alerts(tmp_path / "cut")


EVERYWHERE = [
    *[(1, "step"), (3, "step"), (5, "between"), (5, "bottom"), (6, "step"), (8, "step")],
    *[(8, "step"), (10, "bottom"), (11, "step"), (15, "bottom"), (15, "after")],
]


@pytest.mark.parametrize("plugins", [EVERY_STEP, ["checkpoint"]], ids=["each step", "each epoch"])
@pytest.mark.parametrize("stateful", [False, True], ids=["plain", "stateful"])
@pytest.mark.parametrize("generator", [False, True], ids=["global", "own generator"])
@pytest.mark.parametrize("workers", [0, 2])
def test_loaders(tmp_path, workers, generator, stateful, plugins):
    loader = {"workers": workers, "generator": generator, "stateful": stateful}
    crashes = [(5, "between"), (6, "step"), (8, "step")] if workers else EVERYWHERE
    assert_exact(tmp_path, crashes, loader=loader, plugins=plugins)


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 2},
        {
            "wrap": lambda loader: tqdm(loader, disable=True),
            "loader": {"workers": 1, "generator": True},
        },
        {"wrap": list},
        {"wrap": iter},
        {"attach_loader": True, "loader": {"stateful": True, "workers": 1}},
    ],
    ids=[
        "accumulate",
        "tqdm",
        "order drawn at the top of the epoch",
        "iterator",
        "attached loader",
    ],
)
def test_other_ways_to_feed_the_loop(tmp_path, options):
    assert_exact(tmp_path, [(3, "step"), (8, "step")], **options)


def test_a_stateful_loader_does_not_load_the_finished_batches_again(run_dir):
    crash(run_dir, 14, loader={"stateful": True}, transient=["loads"])
    train(run_dir, loader={"stateful": True}, data=(data := Augmented(18)), transient=["loads"])
    assert data.loads == 4 + 2


def test_a_resume_that_differs_goes_on_and_says_so(run_dir, caplog):
    options, reason = {"loader": {"workers": 1, "persistent_workers": True}}, "persistent workers"
    crash(run_dir, 8, **options)
    train(run_dir, **options)
    assert [step for step, _ in points(run_dir)["loss"]] == list(range(1, 16))
    assert [reason in alert for alert in inexact_alerts(run_dir)] == [True], inexact_alerts(run_dir)
    assert reason in caplog.text


class Total:
    def __init__(self):
        self.items = []

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


def without_epochs(run_dir, crash_step=None):
    total = Total()
    with contextlib.suppress(Crash), tracker.start(run_dir, plugins=EVERY_STEP) as run:
        run.attach(total=total)
        for round_ in range(3):
            for batch in run.steps(range(3)):
                if run.step == crash_step:
                    raise Crash
                total.items.append(batch)
                run.log(size=len(total.items))
                if batch == 1:
                    for _ in run.steps([0], "valid"):
                        run.log(loss=-len(total.items))
            total.items.append(f"after {round_}")
            run.log(rounds=round_)
    return total.items


@pytest.mark.parametrize("step", range(1, 10))
def test_code_between_passes_takes_effect_once(tmp_path, step):
    without_epochs(tmp_path / "cut", step)
    assert without_epochs(tmp_path / "cut") == without_epochs(tmp_path / "whole")
    assert points(tmp_path / "cut") == points(tmp_path / "whole")


class Stream:
    def __init__(self):
        self.at = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        return self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("plugins", [EVERY_STEP, ["checkpoint"]])
def test_an_endless_stream_goes_on_where_it_was(run_dir, plugins, attached):
    for crash_step in (5, 8, None):
        stream = Stream()
        with contextlib.suppress(Crash), tracker.start(run_dir, plugins=plugins) as run:
            run.attach(total=stream if attached else Total())
            for _ in run.epochs(3):
                for batch in run.steps(stream, limit=3):
                    if run.step == crash_step:
                        raise Crash
                    run.log(batch=batch)
    assert points(run_dir)["batch"] == [(step, step) for step in range(1, 10)]
    assert not inexact_alerts(run_dir)


def test_a_finished_run_can_be_made_longer(tmp_path):
    expected = train(tmp_path / "whole", epochs=4)
    train(tmp_path / "cut", epochs=2)
    train(tmp_path / "cut", epochs=2, resume=True)
    crash(tmp_path / "cut", 11, epochs=4, resume=True)
    assert train(tmp_path / "cut", epochs=4) == expected
    cut, whole = points(tmp_path / "cut"), points(tmp_path / "whole")
    assert [step for step, _ in cut.pop("final")] == [10, 20]
    assert all(cut[name] == whole[name] for name in ("loss", "train/loss", "lr"))
    assert [step for step, _ in cut["valid/loss"]] == [0, 5, 10, 15, 20]


def test_going_on_with_a_finished_run_keeps_the_curve_that_its_opening_lines_began(run_dir):
    for epochs in (2, 3):
        with tracker.start(run_dir, plugins=["checkpoint"], resume=True) as run:
            run.attach(total=Total())
            run.log(score=0, step=0)
            for epoch in run.epochs(epochs):
                for _ in run.steps([0]):
                    run.log(score=epoch)
    assert points(run_dir)["score"] == [(step, step) for step in range(4)]


def by_hand(run_dir, crash_step=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with contextlib.suppress(Crash), tracker.start(run_dir, plugins=EVERY_STEP) as run:
        run.attach(model=model, optimizer=optimizer)
        for _ in run.epochs(2):
            for x in run.steps(torch.arange(10.0).reshape(5, 2)):
                if run.step == crash_step:
                    raise Crash
                model(x).sum().backward()
                if run.batch % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
    return model.weight.tolist()


@pytest.mark.parametrize("step", [2, 3, 4, 6, 8])
def test_gradients_accumulated_by_hand_are_resumed(tmp_path, step):
    by_hand(tmp_path / "cut", step)
    last = torch.load(tmp_path / "cut" / tracker.checkpoints.find(tmp_path / "cut").path)
    gradients = [each for _, each in last["ranks"][0]["variables"]["gradients"] if each is not None]
    assert bool(gradients) == (step != 4)
    assert by_hand(tmp_path / "cut") == by_hand(tmp_path / "whole")


def test_what_a_skipped_pass_collected_is_there_after_a_resume(run_dir, caplog):
    def script(lr, steps, crash):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr)
        with tracker.start(run_dir, config={"lr": lr}, plugins=EVERY_STEP, resume=True) as run:
            run.attach(optimizer=optimizer)
            losses = []
            for own_step, loss in enumerate(run.steps(range(steps))):
                losses.append(loss)
                run.log(loss=loss, step=own_step)
            run.log(mean=sum(losses) / len(losses))
            if crash:
                raise Crash

    with pytest.raises(Crash):
        script(0.1, 3, crash=True)
    assert not caplog.text
    script(0.5, 3, crash=False)
    assert points(run_dir) == {
        "loss": [(0, 0), (1, 1), (2, 2)],
        "train/loss": [(3, 1)],
        "mean": [(3, 1)],
    }


def test_the_last_pass_is_the_one_that_a_break_has_left(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        for loss in run.steps([1.0, 2.0, 9.0]):
            run.log(loss=loss)
            if loss == 2:
                break
        assert run.last_pass.means == {"loss": 1.5}


def test_the_last_pass_is_known_again_after_a_resume(run_dir):
    seen = []
    for crash_epoch in (2, None):
        run = tracker.start(run_dir, plugins=["checkpoint"], transient=["seen"])
        with contextlib.suppress(Crash), run:
            run.attach(total=Total())
            for epoch in run.epochs(2):
                seen.append(run.last_pass and run.last_pass.means)
                if epoch == crash_epoch:
                    raise Crash
                for _ in run.steps([0]):
                    run.log(loss=0.5)
    assert seen == [None, {"loss": 0.5}, {"loss": 0.5}]


def test_a_later_until_goes_on_within_the_same_pass(run_dir):
    for until in (3, 3, 5):
        with tracker.start(run_dir, plugins=["checkpoint"], resume=True) as run:
            run.attach(total=Total())
            for batch in run.steps(range(100), until=until):
                run.log(batch=batch)
    assert points(run_dir)["batch"] == [(step, step - 1) for step in range(1, 6)]


def test_with_nothing_attached_the_rerun_replaces_what_it_repeats(run_dir):
    with contextlib.suppress(Crash), tracker.start(run_dir, plugins=["checkpoint"]) as run:
        for step in range(1, 6):
            run.log(a=step, b=step, step=step)
        raise Crash
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        assert (run.resumed, run.step) == (True, 0)
        run.log(a=30, step=3)
    assert points(run_dir) == {"a": [(1, 1), (2, 2), (3, 30)], "b": [(s, s) for s in range(1, 6)]}
    assert not (run_dir / "checkpoints").exists()


def test_step_goes_on_from_a_users_own_checkpoint(run_dir):
    with contextlib.suppress(Crash), tracker.start(run_dir, plugins=[]) as run:
        for _ in run.steps(range(5)):
            run.log(a=1, b=1)
        raise Crash
    with tracker.start(run_dir, plugins=[], step=2) as run:
        for _ in run.steps(itertools.count(), until=3):
            run.log(a=2)
    found = points(run_dir)
    assert (found["a"], found["b"]) == ([(1, 1), (2, 1), (3, 2)], [(1, 1), (2, 1)])


PERIODIC = [{"checkpoint": {"every_steps": 4}}]


def test_rewinding_and_training_again_gives_the_same_run(run_dir):
    expected, curves = train(run_dir, plugins=PERIODIC), points(run_dir)
    crash(run_dir, 9, plugins=PERIODIC, rewind_to=8)
    assert points(run_dir)["loss"] == curves["loss"][:9]
    assert max(each.step for each in tracker.checkpoints.kept(run_dir)) == 8
    assert train(run_dir, plugins=PERIODIC) == expected
    assert points(run_dir) == curves
    with pytest.raises(CheckpointError, match=r"at step 7; it has step 4 \(periodic\)"):
        tracker.start(run_dir, rewind_to=7)


def test_a_rewind_can_be_taken_back(run_dir):
    expected, curves = train(run_dir, plugins=PERIODIC), points(run_dir)
    for step in (4, 12):
        assert cli("rewind", run_dir, "--to", step).returncode == 0
        assert points(run_dir)["loss"] == curves["loss"][:step]
    assert train(run_dir, plugins=PERIODIC) == expected
    assert points(run_dir) == curves


def test_a_fork_inherits_the_history_and_leaves_its_parent_alone(tmp_path):
    parent, child = tmp_path / "parent", tmp_path / "child"

    def picture(run, where):
        if (run.step, where) == (2, "step"):
            run.log_image("early", torch.ones(2, 2))

    crash(parent, 7, plugins=PERIODIC, config={"lr": 1})
    crash(parent, 10, plugins=PERIODIC, config={"lr": 1})
    expected, curves = train(parent, plugins=PERIODIC, during=picture), points(parent)
    files = {path: path.read_bytes() for path in parent.rglob("*") if path.is_file()}
    assert cli("fork", parent, child, "--at", 8).returncode == 0
    assert tracker.fork(parent, child, step=8) == child
    assert files == {path: path.read_bytes() for path in parent.rglob("*") if path.is_file()}
    parent_id = tracker.load(parent).id
    os.rename(parent, tmp_path / "gone")

    assert points(child)["loss"] == curves["loss"][:8]
    assert train(child, plugins=PERIODIC, config={"lr": 2}) == expected
    record = tracker.load(child)
    assert points(child) == curves
    assert (record.parent.run_id, record.parent.step, record.config) == (parent_id, 8, {"lr": 2})
    assert record.id != parent_id
    assert [e.step for e in record.events() if e.type == "checkpoint"].count(8) == 1
    assert cli("check", child).returncode == 0
    with pytest.raises(ResumeError, match="in use"):
        tracker.fork(child, tmp_path / "gone")


def test_a_fork_takes_its_media_along(tmp_path):
    def picture(run, where):
        if where == "step":
            run.log_image("step", torch.ones(1, run.step))

    train(tmp_path / "parent", plugins=PERIODIC, during=picture)
    child = tracker.fork(tmp_path / "parent", tmp_path / "child", step=4)
    assert len(list((child / "media").iterdir())) == 4


def test_resuming_reads_only_the_ends_of_the_log(run_dir):
    def chatter(run, where):
        if (run.step, where) == (2, "step"):
            for _ in range(400):
                run.log_text("padding", "x" * 50_000)
        crash_at(8)(run, where)

    with pytest.raises(Crash):
        train(run_dir, during=chatter)
    process = pytest.importorskip("psutil").Process()
    before = process.io_counters().read_chars
    train(run_dir)
    assert process.io_counters().read_chars - before < 5_000_000
