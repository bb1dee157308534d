"""A resume compares the steps that it trains again with their first values."""

import json
from functools import partial

import pytest
import torch
from click.testing import CliRunner

import tracker
from support.diagnosis import SAVING, crash, nudge, train
from tracker._cli import cli


def verdicts(folder):
    return [(each.step, each.verdict) for each in tracker.load(folder).resumes]


def test_an_exact_resume_says_so_once_whatever_its_timings(run_dir, capsys):
    for at in ({13: crash}, {10: crash}, {22: crash}, {}):
        train(run_dir, SAVING, "console", at=at)
    with tracker.edit(run_dir) as run:
        run.log(score=1)
    assert verdicts(run_dir) == [(7, "reproduced"), (7, "reproduced"), (21, "unchecked")]
    said = [line for line in capsys.readouterr().out.splitlines() if "the resume" in line]
    listed = "but for the logged odd_reading, step_time"
    assert said == 2 * [f"the resume from step 7 reproduced steps 8-9 exactly, {listed}"]
    assert not [event for event in tracker.load(run_dir).events() if event.type == "alert"]
    shown = CliRunner().invoke(cli, ["show", str(run_dir)]).output
    assert shown.count("reproduced steps 8-9 exactly") == 2
    listed = json.loads(CliRunner().invoke(cli, ["show", str(run_dir), "--json"]).output)["resumes"]
    assert [(each["step"], each["verdict"]) for each in listed] == verdicts(run_dir)


@pytest.mark.parametrize(
    ("first", "second", "verdict", "words"),
    [
        ({"attach_scheduler": False}, {"attach_scheduler": False}, "reproduced", "steps 8-13"),
        ({}, {"at": {8: nudge}}, "diverged", "at step 8, there is a difference in the weights"),
        ({}, {"at": {11: nudge}}, "diverged", "at step 11, loss is"),
        ({}, {"at": {9: partial(nudge, by=1e-6)}}, "approximate", "within rounding"),
        (
            {},
            {"at": {9: nudge}, "config": {"new": 1}, "resume": True},
            "approximate",
            "another config",
        ),
    ],
)
def test_a_difference_is_placed_and_sized(run_dir, first, second, verdict, words):
    train(run_dir, SAVING, at={14: crash}, **first)
    train(run_dir, SAVING, **second)
    (resume,) = tracker.load(run_dir).resumes
    assert (resume.step, resume.verdict) == (7, verdict)
    assert words in resume.message


def test_a_resume_that_is_known_to_be_inexact_is_never_called_reproduced(run_dir):
    train(run_dir, SAVING, at={10: crash}, attach_scheduler=False)
    train(run_dir, SAVING)
    assert verdicts(run_dir) == [(7, "approximate")]


@pytest.mark.parametrize("name", ["kl_weight", "time_in_seconds"])
@pytest.mark.parametrize("trains", [True, False])
def test_a_value_counts_by_what_it_does_and_not_by_its_name(run_dir, name, trains):
    for last in (7, 9):
        plugins = [{"checkpoint": {"last_every_steps": 4}}]
        run, lost = tracker.start(run_dir, plugins=plugins, transient=["lost"]), 0
        run.attach(model=(model := torch.nn.Linear(1, 1)))
        for _ in run.steps(range(20)):
            lost += 32
            model.bias.data += lost * trains
            run.log({name: lost})
            if run.step == last:
                break
        run.finish(KeyboardInterrupt())
    (resume,) = tracker.load(run_dir).resumes
    assert resume.verdict == ("diverged" if trains else "reproduced")
    assert ("the weights of 'model'" if trains else f"the logged {name}") in resume.message


def test_rewinding_and_forking_are_no_resumes_until_training_goes_on(run_dir):
    train(run_dir, SAVING, at={19: crash})
    CliRunner().invoke(cli, ["rewind", str(run_dir), "--to", "7"])
    fork = tracker.fork(run_dir, run_dir.with_name("fork"))
    assert verdicts(run_dir) == verdicts(fork) == []
    for folder in (run_dir, fork):
        train(folder, SAVING)
    assert (verdicts(run_dir), verdicts(fork)) == ([(7, "reproduced")], [(7, "unchecked")])
