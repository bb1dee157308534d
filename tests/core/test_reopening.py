"""A script that opens a run without training it adds to the history, and takes nothing away."""

import contextlib

import pytest
import torch

import tracker
from support import tensorboard
from support.jobs import Crash, crash_at, points, train
from support.processes import cli, python
from tracker.errors import CheckpointError, ResumeError

EACH_EPOCH = ["checkpoint"]


def ends(run_dir):
    return [(e.status, e.reason) for e in tracker.load(run_dir).events() if e.type == "end"]


def crashed(run_dir, plugins, step=8, place="step"):
    with pytest.raises(Crash):
        train(run_dir, plugins=plugins, during=crash_at(step, place))


@pytest.mark.parametrize("plugins", [EACH_EPOCH, []], ids=["checkpoints", "none"])
def test_tagging_a_failed_run_keeps_its_status_and_its_curves(tmp_path, plugins):
    crashed(run_dir := tmp_path / "cut", plugins)
    before = points(run_dir)
    with tracker.start(run_dir, plugins=plugins) as run:
        run.tag("diverged")
        assert points(run_dir) == before
    assert (tracker.load(run_dir).tags, points(run_dir)) == ({"diverged": ""}, before)
    assert ends(run_dir) == [("failed", "Crash")] * 2
    assert train(run_dir, plugins=plugins) == train(tmp_path / "whole", plugins=plugins)
    assert points(run_dir) == points(tmp_path / "whole")
    assert tracker.load(run_dir).status == "finished"


def test_a_note_does_not_finish_a_killed_run_that_had_no_loops(run_dir):
    code = "import os, sys, tracker; tracker.start(sys.argv[1], plugins=[]).log(a=1); os._exit(1)"
    python(code, run_dir)
    with tracker.start(run_dir, plugins=[]) as run:
        run.note("the node went down")
    assert tracker.load(run_dir).status == "killed"
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(a=2)
    assert (tracker.load(run_dir).status, points(run_dir)) == ("finished", {"a": [(1, 2)]})


def test_scoring_a_failed_run_saves_and_deletes_no_checkpoint(run_dir):
    crashed(run_dir, EACH_EPOCH)
    before, kept = points(run_dir), tracker.checkpoints.kept(run_dir)
    with tracker.start(run_dir, plugins=EACH_EPOCH) as run:
        run.attach(schedule=Anything())
        run.load_best()
        for _ in run.steps([0], "valid"):
            run.log(loss=0.0)
    assert points(run_dir) == before | {"valid/loss": [*before["valid/loss"], (6, 0)]}
    assert (tracker.load(run_dir).status, tracker.checkpoints.kept(run_dir)) == ("failed", kept)


class Anything:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def test_a_finished_run_stays_finished_if_the_script_fails_before_training(run_dir):
    train(run_dir, plugins=EACH_EPOCH)
    with pytest.raises(CheckpointError), tracker.start(run_dir, resume=True, plugins=[]) as run:
        run.attach(model=torch.nn.Linear(7, 7))
    assert tracker.load(run_dir).status == "finished"


def test_a_resume_that_fails_before_training_records_why_and_abandons_nothing(run_dir):
    crashed(run_dir, EACH_EPOCH)
    before = points(run_dir)
    with contextlib.suppress(KeyError), tracker.start(run_dir, plugins=EACH_EPOCH):
        raise KeyError("data")
    assert (ends(run_dir)[-1], points(run_dir)) == (("failed", "KeyError: 'data'"), before)


def test_a_value_is_added_after_a_finished_run_that_had_no_loops(run_dir):
    for values in ([1, 2, 3], [], [4], [5, 6]):
        with tracker.start(run_dir, plugins=[], resume=True) as run:
            for value in values:
                run.log(loss=value)
    assert points(run_dir) == {"loss": [(step, step) for step in range(1, 7)]}


def test_a_value_is_added_after_a_curve_that_had_its_own_steps(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(loss=1, step=10)
        run.log_text("sample", "one")
    with tracker.start(run_dir, plugins=[], resume=True) as run:
        run.log_text("sample", "two")
        run.log(loss=2)
    assert points(run_dir) == {"loss": [(10, 1), (11, 2)]}
    assert [e.text for e in tracker.load(run_dir).events() if e.type == "text"] == ["one", "two"]


@pytest.mark.parametrize("plugins", [EACH_EPOCH, []], ids=["checkpoints", "none"])
@pytest.mark.parametrize("name", ["loss", "valid/loss"], ids=["from the loops", "from the setup"])
@pytest.mark.parametrize("finished", [True, False], ids=["finished", "failed"])
def test_a_value_is_added_after_the_curve_of_a_run_with_loops(run_dir, plugins, name, finished):
    if finished:
        train(run_dir, plugins=plugins)
    else:
        crashed(run_dir, plugins)
    before = points(run_dir)
    with tracker.start(run_dir, plugins=plugins, resume=True) as run:
        run.log({name: 9.0})
    assert points(run_dir) == before | {name: [*before[name], (before[name][-1][0] + 1, 9)]}


@pytest.mark.parametrize(("plugins", "step"), [(EACH_EPOCH, 5), ([], 0)], ids=["resume", "restart"])
def test_a_value_that_only_a_rerun_logs_before_its_loops_has_the_step_it_starts_from(
    tmp_path, plugins, step
):
    crashed(run_dir := tmp_path / "cut", plugins)
    train(run_dir, plugins=plugins, opening=lambda run: run.log({"loss": 9.0}))
    train(tmp_path / "whole", plugins=plugins)
    assert (step, 9) in points(run_dir)["loss"]
    assert [point for point in points(run_dir)["loss"] if point != (step, 9)] == points(
        tmp_path / "whole"
    )["loss"]


def test_thousands_of_values_can_be_added_after_a_curve_from_the_loops(run_dir):
    crashed(run_dir, EACH_EPOCH)
    before = points(run_dir)
    with tracker.start(run_dir, plugins=EACH_EPOCH) as run:
        for value in range(2500):
            run.log({"loss": value})
    added = [(9 + value, value) for value in range(2500)]
    assert points(run_dir) == before | {"loss": before["loss"] + added}


def test_training_a_finished_run_again_without_checkpoints_replaces_its_curves(run_dir):
    train(run_dir, plugins=[])
    before = points(run_dir)
    train(run_dir, plugins=[], resume=True)
    assert points(run_dir) == before


def test_a_sink_follows_a_resume_that_comes_after_a_tag(run_dir):
    plugins = ["checkpoint", "tensorboard"]
    crashed(run_dir, plugins)
    with tracker.start(run_dir, plugins=plugins) as run:
        run.tag("looked at")
    assert tensorboard.scalars(run_dir) == tensorboard.logged_scalars(run_dir)
    train(run_dir, plugins=plugins)
    assert tensorboard.scalars(run_dir) == tensorboard.logged_scalars(run_dir)


def test_a_refusal_carries_its_reason(run_dir):
    def refused(**options):
        with pytest.raises(ResumeError) as caught:
            tracker.start(run_dir, plugins=[], **options)
        return caught.value.reason, caught.value.changes

    tracker.start(run_dir, config={"lr": 1}, plugins=[]).finish(Crash())
    assert refused(resume=False) == ("exists", {})
    assert refused(config={"lr": 2}) == ("config_changed", {"lr": "1 -> 2"})
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(loss=1)
    assert refused() == ("finished", {})


def test_a_resume_that_cannot_work_leaves_a_killed_run_as_it_was(run_dir):
    with contextlib.suppress(KeyboardInterrupt):
        train(run_dir, plugins=EACH_EPOCH, config={"width": 8}, during=interrupt_at_eight)
    with (
        pytest.raises(CheckpointError),
        tracker.start(run_dir, config={"width": 7}, plugins=[], resume=True) as run,
    ):
        run.attach(model=torch.nn.Linear(7, 7))
    assert (tracker.load(run_dir).status, tracker.load(run_dir).config) == ("killed", {"width": 8})


def interrupt_at_eight(run, where):
    if run.step == 8:
        raise KeyboardInterrupt


def test_a_test_of_the_best_weights_has_their_step_and_epoch(run_dir):
    with tracker.start(run_dir, plugins=EACH_EPOCH) as run:
        run.attach(model=torch.nn.Linear(1, 1))
        for epoch in run.epochs(3):
            list(run.steps(range(4)))
            run.log({"valid/loss": abs(epoch - 2)})
        run.load_best()
        for _ in run.steps([0], "test"):
            run.log(loss=0.5)
    assert (points(run_dir)["test/loss"], run.last_pass.epoch) == ([(8, 0.5)], 2)
    assert "12 (epoch 3)" in cli("show", run_dir).stdout
    assert '"epoch": 3' in cli("ls", run_dir, "--json").stdout.replace('":3', '": 3')


def test_check_names_the_command_that_feeds_each_sink(run_dir):
    crashed(run_dir, [])
    assert cli("replay", run_dir, "--to", "stats").returncode == 0
    train(run_dir, plugins=[])
    assert "`tracker replay --to stats`" in cli("check", run_dir).stdout
