"""Handmade runs have one event a second, so the right figures can be counted."""

import json
import math
from dataclasses import asdict

import pytest

import tracker
from support.handmade import HandmadeRun
from support.jobs import Crash, crash_at, train
from support.processes import cli
from tracker import events


def save(run, step, roles=("last",)):
    position = (run.attempt, (run.dir / f"log/{run.attempt:04d}.jsonl").stat().st_size)
    fields = {"path": "checkpoints/a.pt", "epoch": 1, "size": 0, "sha256": "", "seconds": 0.5}
    run.add(events.Checkpoint(step=step, roles=list(roles), position=position, **fields))
    return position


def crashed_and_preempted(folder):
    run = HandmadeRun(folder)
    run.time += 9
    run.add(events.Horizon()).log(range(1, 21), loss=0)
    position = save(run, 20)
    run.log(range(21, 28), loss=0).time += 99

    run.start(step=20, from_position=position).add(events.Horizon()).log(range(21, 31), loss=0)
    position = save(run, 30)
    run.end("killed", step=30).time += 49

    run.start(step=30, from_position=position).add(events.Horizon()).log(range(31, 41), loss=0)
    save(run, 40, ["final"])
    return run.end(step=40)


# Each save's own second is half a second of training and half a second of waiting.
EXPECTED = {"kept": 41.5, "redone": 7, "saving": 3.5, "starting": 12, "down": 150}


def test_every_second_is_counted_once(run_dir):
    run = crashed_and_preempted(run_dir)
    goodput = tracker.load(run_dir).goodput
    assert asdict(goodput) == EXPECTED
    assert goodput.share == 41.5 / (run.time - run.events()[0].time)


def test_a_later_tag_and_the_pause_after_a_finish_are_no_downtime(run_dir):
    run = crashed_and_preempted(run_dir)
    run.time += 1000
    run.start(step=40).add(events.Tags(tags={"a": ""})).end()
    assert asdict(tracker.load(run_dir).goodput) == EXPECTED
    run.start(step=40).add(events.Horizon()).log([41], loss=0).end()
    assert asdict(tracker.load(run_dir).goodput) == EXPECTED | {"kept": 43.5, "starting": 13}


def test_restarts_that_fail_before_a_step_are_counted(run_dir):
    run = HandmadeRun(run_dir).add(events.Horizon()).log(range(1, 11), loss=0).end("failed")
    failure = {"cause": "error", "message": "", "rank": 0, "host": ""}
    run.start(edit=True).add(events.Failure(launched=run.time - 0.5, **failure)).time += 8
    run.start(step=10).time += 19
    run.end("failed")
    expected = {"kept": 11, "redone": 0, "saving": 0, "starting": 1 + 1.5 + 20, "down": 0.5 + 9}
    assert asdict(tracker.load(run_dir).goodput) == expected


def test_a_hang_that_ends_an_attempt_is_downtime(run_dir):
    run = HandmadeRun(run_dir).add(events.Horizon()).log(range(1, 11), loss=0)
    run.time += 299
    run.add(events.Hang(seconds=300, suspects=[], ranks=[]))
    failure = {"cause": "hang", "message": "", "rank": 0, "host": "", "launched": 0}
    run.add(events.Failure(attempt=run.attempt, **failure))
    run.start(supersedes=True).add(events.Supersede(step=1, of="metrics", names=["loss"]))
    goodput = tracker.load(run_dir).goodput
    assert (goodput.redone, goodput.down) == (10, 302)


def test_a_rerun_without_checkpoints_redoes_everything(run_dir):
    run = HandmadeRun(run_dir).log(range(1, 12), loss=0).start(supersedes=True)
    run.add(events.Supersede(step=1, of="metrics", names=["loss"])).log(range(1, 6), loss=0)
    expected = {"kept": 4, "redone": 10, "saving": 0, "starting": 3, "down": 1}
    assert asdict(tracker.load(run_dir).goodput) == expected


def test_a_run_that_never_trained_has_no_time(run_dir):
    assert tracker.load(HandmadeRun(run_dir).end().dir).goodput.share == 0


def test_show_says_where_the_time_went_and_how_often_to_save(run_dir):
    crashed_and_preempted(run_dir)
    shown = " ".join(cli("show", run_dir).stdout.split())
    assert "19% kept (0:42); redone 0:07, saving 0:04, starting 0:12, down 2:30" in shown
    assert "last_every_minutes=0.12" in shown
    data = json.loads(cli("show", run_dir, "--json").stdout)
    assert data["goodput"] == EXPECTED | {"share": 41.5 / 214}
    assert data["save_advice"]["interval_seconds"] == math.sqrt(2 * 0.5 * 48.5)


def test_a_real_run_adds_up_to_its_wall_time(run_dir):
    with pytest.raises(Crash):
        train(run_dir, plugins=["checkpoint"], during=crash_at(9))
    train(run_dir, plugins=["checkpoint"])
    record = tracker.load(run_dir)
    first, *_, last = record.events()
    seconds = asdict(record.goodput).values()
    assert min(seconds) > 0
    # The checkpoint before the first pass is counted once, as part of starting.
    assert sum(seconds) == pytest.approx(last.time - first.time, abs=1e-5)
