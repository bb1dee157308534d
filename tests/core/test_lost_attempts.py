"""Attempts that die in a row, each leaving any part of its log and of its checkpoints.

That is what a run at a URL is left with when machines vanish. Here it is done to a plain folder,
which is quick enough to try hundreds of cases.
"""

import random
import shutil
from itertools import accumulate

import pytest

import tracker
from support.jobs import Crash, crash_at, points, train
from tracker._checkpoints.index import listed_in, write_index
from tracker._log.reader import attempt_files

SAVING = {
    "no checkpoints": [],
    "each epoch": [{"checkpoint": {"keep_best": 0, "keep_last": 99}}],
    "steps and best": [{"checkpoint": {"last_every_steps": 2, "keep_best": 99, "keep_last": 99}}],
}


def history(run_dir):
    ends = [e for e in tracker.load(run_dir).events() if e.type in ("pass_end", "epoch_end")]
    return points(run_dir), [(e.type, e.step, e.epoch, getattr(e, "means", None)) for e in ends]


def lose_the_end(run_dir, rng, spare):
    """Cuts the latest log after some line, and unlists checkpoints that had not been sent."""
    attempt, path = max(attempt_files(run_dir).items())
    lengths = map(len, path.read_bytes().splitlines(keepends=True))
    size = rng.choice([0, *accumulate(lengths)][:-1])
    with path.open("r+b") as log:
        log.truncate(size)
    if (folder := run_dir / "checkpoints").exists():
        sent = [
            each
            for each in listed_in(run_dir)
            if each.position.attempt < attempt
            or (each.position.offset < size and rng.random() < 0.5)
        ]
        # A plain folder takes an unlisted checkpoint for an unfinished save while its file is there.
        shutil.copytree(folder, spare, dirs_exist_ok=True)
        shutil.copytree(spare, folder, dirs_exist_ok=True)
        write_index(run_dir, sent)


@pytest.mark.parametrize("plugins", SAVING.values(), ids=SAVING)
def test_whatever_is_left_of_each_attempt_the_history_is_an_uninterrupted_ones(tmp_path, plugins):
    expected = train(tmp_path / "whole", plugins=plugins), history(tmp_path / "whole")
    for seed in range(12):
        rng, run_dir, step = random.Random(seed), tmp_path / str(seed), 0
        for _ in range(4):
            step = min(14, step + rng.randint(1, 5))
            with pytest.raises(Crash):
                train(run_dir, plugins=plugins, during=crash_at(step))
            lose_the_end(run_dir, rng, tmp_path / f"spare {seed}")
        assert (train(run_dir, plugins=plugins), history(run_dir)) == expected, seed
