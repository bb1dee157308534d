"""A resume compares the steps that it trains again with their first values."""

import json
from functools import partial

import pytest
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
    assert said == 2 * ["the resume from step 7 reproduced steps 8-9 exactly"]
    shown = CliRunner().invoke(cli, ["show", str(run_dir)]).output
    assert shown.count("reproduced steps 8-9 exactly") == 2
    listed = json.loads(CliRunner().invoke(cli, ["show", str(run_dir), "--json"]).output)["resumes"]
    assert [(each["step"], each["verdict"]) for each in listed] == verdicts(run_dir)


@pytest.mark.parametrize(
    ("first", "second", "verdict", "words"),
    [
        (
            {"attach_scheduler": False},
            {"attach_scheduler": False},
            "diverged",
            "at step 12, loss is",
        ),
        ({}, {"at": {11: nudge}}, "diverged", "not attached"),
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
    for at in ({10: crash}, {}):
        train(run_dir, SAVING, at=at, attach_scheduler=False)
    assert verdicts(run_dir) == [(7, "approximate")]


def test_a_counter_that_starts_again_is_no_timing(run_dir):
    import torch

    for last in (6, 9):
        run, seen = tracker.start(run_dir, plugins=[{"checkpoint": {"last_every_steps": 4}}]), 0
        run.attach(model=torch.nn.Linear(1, 1))
        for _ in run.steps(range(20)):
            seen += 32
            run.log(loss=1 / run.step, tokens=seen, memory_mb=seen)
            if run.step == last:
                break
        run.finish(KeyboardInterrupt())
    (resume,) = tracker.load(run_dir).resumes
    assert (resume.verdict, "tokens is 160 at first and 32 now" in resume.message) == (
        "diverged",
        True,
    )


def test_rewinding_and_forking_are_no_resumes_until_training_goes_on(run_dir):
    train(run_dir, SAVING, at={19: crash})
    CliRunner().invoke(cli, ["rewind", str(run_dir), "--to", "7"])
    fork = tracker.fork(run_dir, run_dir.with_name("fork"))
    assert verdicts(run_dir) == verdicts(fork) == []
    for folder in (run_dir, fork):
        train(folder, SAVING)
    assert (verdicts(run_dir), verdicts(fork)) == ([(7, "reproduced")], [(7, "unchecked")])
