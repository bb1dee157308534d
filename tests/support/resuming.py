"""Stopping a small script at a step and running it again, all in the test's own process."""

import contextlib

import torch
from torch import nn

import tracker
from support.jobs import EVERY_STEP, Crash


def started(folder, **options):
    """Returns a run with a seeded model and its optimizer attached, and the model."""
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    run = tracker.start(folder, **{"plugins": EVERY_STEP} | options)
    run.attach(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.5))
    return run, model


def learn(run, target=1.0, stop=None):
    """Makes an update that depends on ``target``, and crashes if this is the step ``stop``."""
    optimizer = run.attached["optimizer"]
    optimizer.zero_grad()
    loss = (run.attached["model"](torch.randn(2)) - target).square().sum()
    loss.backward()
    optimizer.step()
    run.log(loss=loss)
    if run.step == stop:
        raise Crash


def interrupted(script, folder, *stops):
    for stop in stops:
        with contextlib.suppress(Crash):
            script(folder, stop)
            raise AssertionError(f"the script did not reach step {stop}")
    return script(folder, None)


def alerts(folder):
    return [event.message for event in tracker.load(folder).events() if event.type == "alert"]


def assert_exact(script, folder, *stops):
    """``script(folder, stop)`` returns what must come out the same."""
    expected = script(folder / "whole", None)
    assert interrupted(script, folder / "cut", *stops) == expected
    whole, cut = tracker.load(folder / "whole"), tracker.load(folder / "cut")
    assert {n: cut.metric(n).values for n in cut.names} == {
        n: whole.metric(n).values for n in whole.names
    }
    assert alerts(folder / "cut") == []
    return expected
