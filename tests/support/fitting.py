"""Small datasets, models and interruptions for the tests of ``fit``."""

import os
import random
import signal

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import tracker
from tracker.training import Recipe, fit

EVERY_STEP = {"checkpoint": {"last_every_steps": 1}}


class Crash(Exception):
    pass


class At:
    """A plugin that calls ``act(run)`` at the end of a training step, before it can be saved."""

    def __init__(self, step, act=None):
        self._step, self._act = step, act

    @tracker.hookimpl
    def on_step(self, run, progress):
        if progress.phase == "train" and self._step in (None, run.step):
            self._act(run)


class CrashAt:
    essential = True  # so that its exception is not contained

    def __init__(self, step):
        self._step = step

    @tracker.hookimpl
    def on_step(self, run, progress):
        if progress.phase == "train" and run.step == self._step:
            raise Crash


def blobs(size, seed=0, dtype=torch.float32):
    """Three classes that four features separate."""
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


class Augmented(Dataset):
    """Draws from all three global generators for each sample."""

    def __init__(self, size):
        self._clean = blobs(size)
        self.loaded = []

    def __len__(self):
        return len(self._clean)

    def __getitem__(self, index):
        self.loaded.append(index)
        x, y = self._clean[index]
        return x + 0.1 * (torch.randn(4) + random.random() + np.random.rand()), y


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def noisy_mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 3)
    )


def trained(folder, model, train, valid=None, *, plugins=(), test=None, resume="auto", **recipe):
    with tracker.start(folder, plugins=plugins, resume=resume, transient=["loaded"]) as run:
        fit(run, model, train, valid, Recipe(**{"device": "cpu"} | recipe), test=test)
    return model


def points(folder):
    record = tracker.load(folder)
    return {
        name: list(zip(m.steps, m.values, strict=True))
        for name in record.names
        for m in [record.metric(name)]
    }


def events(folder, kind):
    return [event for event in tracker.load(folder).events() if event.type == kind]


def assert_identical(one, other):
    states = [each.state_dict() if isinstance(each, nn.Module) else each for each in (one, other)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def signalled_with_workers(folder, step):
    """At ``step``, SIGTERM goes to the whole process group, as from a scheduler. Use ``launch``."""
    everyone = At(step, lambda _: os.killpg(os.getpid(), signal.SIGTERM))
    options = {"epochs": 1, "batch_size": 4, "workers": 2, "plugins": ["checkpoint", everyone]}
    return trained(folder, noisy_mlp(), Augmented(40), **options)
