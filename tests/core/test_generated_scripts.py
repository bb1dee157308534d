"""Generated scripts are stopped and resumed. ``python -m benchmarks._scripts SEED`` tries one."""

import pickle
import subprocess
import sys

import pytest

from benchmarks._harness import ROOT
from benchmarks._scripts.generator import TRAITS, Script, generate
from benchmarks._scripts.part import Outcome
from benchmarks._scripts.stops import Stop

SEEDS = range(60)

#: The runner sets up multiprocessing's one fork server, so it gets a process to itself.
RUNNER = """
import pickle, sys
from benchmarks._scripts.judging import try_scripts

pickle.dump(list(try_scripts(pickle.load(sys.stdin.buffer))), sys.stdout.buffer)
"""

PLAIN = """
import json, os, torch, tracker

torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
with tracker.start("run", config={config}, plugins=["checkpoint"]) as run:
    run.attach(model=model)
    for epoch in run.epochs(2):
        for x in run.steps(range(5)):
            model.bias.data += x
            run.log(loss=model.bias)
            if os.environ["STOP"] and run.step == 9:
                raise InterruptedError
    {after}
    with open("final.json", "w") as file:
        json.dump(model.weight.tolist(), file)
"""


def plain(config="None", after=""):
    stop = Stop("exception", "step", 9, finished=8, left=1)
    text = PLAIN.format(config=config, after=after)
    return Script(-1, text, (), (stop,), frozenset({Outcome.EXACT}), timing="")


#: Each goes wrong on purpose, where no check of a resume can see it or be blamed for it.
CONTROLS = {
    "nothing wrong": (plain(), Outcome.EXACT),
    "other weights": (plain(after="model.weight.data += 1e-6 * run.resumed"), Outcome.WRONG),
    "another curve": (plain(after="run.log(score=int(run.resumed))"), Outcome.WRONG),
    "an alert": (
        plain(after="run.resumed and run.emit(tracker.events.Alert(kind='x', message='x'))"),
        Outcome.FALSE_ALARM,
    ),
    "a refusal": (plain(config="{'stop': os.environ['STOP']}"), Outcome.REFUSED),
    "a late refusal": (
        plain(after="if run.resumed: raise tracker.errors.ResumeError('no')"),
        Outcome.ERROR,
    ),
    "a crash": (plain(after="assert not run.resumed"), Outcome.ERROR),
}


@pytest.fixture(scope="module")
def trials():
    scripts = {seed: generate(seed) for seed in SEEDS}
    scripts |= {name: script for name, (script, _) in CONTROLS.items()}
    given = pickle.dumps(list(scripts.values()))
    done = subprocess.run(
        [sys.executable, "-c", RUNNER], input=given, capture_output=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr.decode()
    return dict(zip(scripts, pickle.loads(done.stdout), strict=True))


@pytest.mark.parametrize("seed", SEEDS)
def test_it_is_exact_or_else_marked_or_refused_for_a_cause(trials, seed):
    trial = trials[seed]
    assert not trial.failed, f"{trial.script}\n{trial}"


@pytest.mark.parametrize("name", CONTROLS)
def test_the_judge_finds_what_was_put_there(trials, name):
    assert trials[name].outcome == CONTROLS[name][1], trials[name].reason


def test_these_seeds_have_every_trait():
    assert {trait for seed in SEEDS for trait in generate(seed).traits} == TRAITS


def test_most_scripts_must_be_exact_and_none_may_be_wrong_or_alarmed():
    allowed = [generate(seed).allowed for seed in SEEDS]
    assert allowed.count({Outcome.EXACT}) == 50
    assert set().union(*allowed) == {Outcome.EXACT, Outcome.REFUSED, Outcome.MARKED}
