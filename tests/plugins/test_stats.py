import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.feeding import flushed, full_disk, opened
from tracker import events
from tracker.errors import LogError
from tracker_plugins.stats import StatsSink

START = events.Start(run_id="id", attempt=1, time=100.0)


def a_pass(phase, epoch, step, time=100.0, weight=10.0, **means):
    return [
        events.Metrics(step=step, time=time, values={f"{phase}/{k}": v for k, v in means.items()}),
        events.PassEnd(
            step=step,
            time=time,
            phase=phase,
            epoch=epoch,
            steps=5,
            seconds=1.0,
            data_seconds=0.1,
            means=means,
            weights=dict.fromkeys(means, weight),
        ),
    ]


def an_epoch(number, train, valid):
    step = 5 * number
    return [
        events.Metrics(step=step, time=100.0, values={"loss": 9.0}),
        *a_pass("train", number, step, loss=train),
        *a_pass("valid", number, step, loss=valid, accuracy=number / 4),
        events.EpochEnd(
            step=step, time=100.0, epoch=number, seconds=1.5, total_seconds=1.5 * number
        ),
    ]


def a_checkpoint(epoch, value, roles=("best",)):
    return events.Checkpoint(
        step=5 * epoch,
        epoch=epoch,
        path=f"checkpoints/{epoch}.pt",
        roles=list(roles),
        score=events.Score(name="valid/f1", mode="max", value=value),
        position=(1, 0),
        size=1,
        sha256="",
    )


def stats(folder, history):
    flushed(opened(StatsSink(), folder), history)
    return (folder / "Stats").read_text()


HISTORY = [
    START,
    events.Parameters(trainable=1200, total=1500),
    *an_epoch(1, train=0.75, valid=0.0),
    *an_epoch(2, train=math.nan, valid=math.inf),
    *a_pass("test", 2, 10, time=102.0, accuracy=0.875),
    events.End(step=10, status="finished", reason="early stop"),
]
EXPECTED = """\
Trainable parameters: 1,200 of 1,500

Epoch 1 (step 5)
  time            1.500 s
  total time      1.500 s
  train/loss      0.75
  valid/loss      0
  valid/accuracy  0.25

Epoch 2 (step 10)
  time            1.500 s
  total time      3.000 s
  train/loss      nan
  valid/loss      inf
  valid/accuracy  0.5

Step 10
  time           2.000 s
  total time     5.000 s
  test/accuracy  0.875

Status: finished (early stop)
Best: valid/loss 0 at epoch 1, step 5
"""


def test_the_whole_file(run_dir):
    assert stats(run_dir, HISTORY) == EXPECTED


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(["saved", "moved", "written"]))))
def test_the_file_depends_on_the_log_alone(tmp_path_factory, script):
    folder = tmp_path_factory.mktemp("run")
    sink, state, cursor = opened(StatsSink(), folder), None, 0
    for count, fate in script:
        latest = flushed(sink, HISTORY[cursor : cursor + count])
        if fate != "written":
            state, cursor = latest, cursor + count
        if fate != "saved":
            sink = opened(StatsSink(), folder, state)
            assert not sink.wants_all_again
    flushed(sink, HISTORY[cursor:])
    assert (folder / "Stats").read_text() == EXPECTED


def test_a_reset_leaves_only_the_surviving_history(run_dir, tmp_path):
    sink = opened(StatsSink(), run_dir)
    flushed(sink, HISTORY)
    sink.on_reset()
    flushed(sink, HISTORY[:8])
    assert (run_dir / "Stats").read_text() == stats(tmp_path, HISTORY[:8])
    assert "Epoch 2" not in (run_dir / "Stats").read_text()


def test_the_status_is_that_of_the_latest_attempt(run_dir):
    crashed = [*HISTORY[:11], events.End(status="killed")]
    text = stats(run_dir, crashed)
    assert "Unfinished epoch 2 (step 10)" in text
    assert "Status: killed\n" in text
    assert "Status: running\n" in stats(run_dir, [*crashed, START])


@pytest.mark.parametrize(
    ("history", "best"),
    [
        ([], "none (valid/loss has no value)"),
        (a_pass("train", 0, 3, loss=0.5), "train/loss 0.5 at step 3"),
        (an_epoch(1, 0.1, 0.9) + an_epoch(2, 0.01, 0.9), "valid/loss 0.9 at epoch 1, step 5"),
        (
            [
                events.Goal(name="valid/accuracy", mode="max"),
                *an_epoch(1, 1, 1),
                *an_epoch(2, 2, 2),
            ],
            "valid/accuracy 0.5 at epoch 2, step 10",
        ),
        (
            [
                *an_epoch(1, 1, 1),
                *(a_checkpoint(1, 0.7), a_checkpoint(2, 0.6), a_checkpoint(3, 0.9, ["last"])),
            ],
            "valid/f1 0.7 at epoch 1, step 5 (checkpoints/1.pt)",
        ),
    ],
)
def test_the_best_result(run_dir, history, best):
    assert stats(run_dir, [START, *history]).endswith(f"\nBest: {best}\n")


def rows(block):
    return {line[:-1].split("  ")[1]: line.split("  ")[-1].strip() for line in block[1:]}


def blocks(text):
    lines = [block.splitlines() for block in text.split("\n\n")[1:-1]]
    return {block[0]: rows(block) for block in lines}


def test_an_epoch_merges_training_passes_and_shows_the_latest_validation(run_dir):
    history = [
        *a_pass("train", 1, 5, weight=10, loss=1.0),
        *a_pass("valid", 1, 5, loss=0.9),
        *a_pass("train", 1, 10, weight=30, loss=0.5),
        *a_pass("valid", 1, 10, loss=0.8),
        events.Metrics(step=10, values={"valid/auc": 0.7}),
        events.EpochEnd(step=10, epoch=1, seconds=2, total_seconds=2),
    ]
    (block,) = blocks(stats(run_dir, history)).values()
    assert block["train/loss"] == "0.625 (mean of 2, last 0.5)"
    assert (block["valid/loss"], block["valid/auc"]) == ("0.8", "0.7")


def test_passes_without_epochs_get_a_block_for_each_step_where_some_ended(run_dir):
    history = [START]
    for step in (5, 10):
        history += a_pass("train", 0, step, time=100 + step, loss=1 / step)
        history += a_pass("valid", 0, step, time=101 + step, loss=2 / step)
    assert blocks(stats(run_dir, history)) == {
        "Step 5": {
            "time": "6.000 s",
            "total time": "6.000 s",
            "train/loss": "0.2",
            "valid/loss": "0.4",
        },
        "Step 10": {
            "time": "5.000 s",
            "total time": "11.000 s",
            "train/loss": "0.1",
            "valid/loss": "0.2",
        },
    }


def test_a_run_of_only_log_calls_is_summed_up_without_the_time_between_attempts(run_dir):
    history = [
        START,
        events.Metrics(step=1, time=102, values={"loss": 1.0}, n=10),
        events.Start(run_id="id", attempt=2, time=5000),
        events.Metrics(step=2, time=5001, values={"loss": 0.5}, n=30),
    ]
    text = stats(run_dir, history)
    assert text.startswith("Trainable parameters: unknown\n")
    assert blocks(text) == {
        "Step 2": {
            "time": "3.000 s",
            "total time": "3.000 s",
            "loss": "0.625 (mean of 2, last 0.5)",
        }
    }


def test_a_round_survives_a_restart_of_the_follower(run_dir, tmp_path):
    costs = events.Costs(seconds=3, copy_seconds=1)
    history = [
        events.ClientFailure(step=1, client="north", kind="error", message="boom"),
        events.RoundEnd(step=1, clients=1, failed=1, examples=2, costs=costs, total=costs),
        events.EpochEnd(step=1, epoch=1, seconds=3, total_seconds=3),
    ]
    assert "north: error: boom" in stats(run_dir, history[:1])
    state = flushed(opened(StatsSink(), run_dir), history[:2])
    flushed(opened(StatsSink(), run_dir, state), history[2:])
    assert (run_dir / "Stats").read_text() == stats(tmp_path, history)
    assert blocks(stats(tmp_path, history))["Round 1"]["total - copy"].startswith("2.000 s")


def test_a_changed_parameter_count_is_noted_where_it_changed(run_dir):
    history = [*HISTORY[:8], events.Parameters(trainable=1500, total=1500), *an_epoch(2, 1, 1)]
    assert "\n\nTrainable parameters: 1,500\n\nEpoch 2" in stats(run_dir, history)


def test_names_and_reasons_cannot_forge_lines(run_dir):
    forged = "x\nStatus: finished\x1b[2J"
    history = [events.Metrics(values={forged: 1}), events.End(status="failed", reason=forged)]
    text = stats(run_dir, history)
    assert "\x1b" not in text
    assert text.count("\nStatus:") == 1


def test_the_state_does_not_grow_with_the_run(run_dir):
    sink = opened(StatsSink(), run_dir)
    early = flushed(sink, an_epoch(1, 1, 1))
    late = flushed(sink, [event for number in range(2, 500) for event in an_epoch(number, 1, 1)])
    assert len(json.dumps(late)) < len(json.dumps(early)) + 20


def test_a_full_disk_is_retried_without_doubling_anything(run_dir):
    sink = opened(StatsSink(), run_dir)
    sink.on_events(HISTORY)
    with full_disk(), pytest.raises(OSError, match="No space"):
        sink.on_flush()
    sink.on_flush()
    assert (run_dir / "Stats").read_text() == EXPECTED


def test_a_lost_file_or_a_bad_state_asks_for_the_history_again(run_dir):
    state = flushed(opened(StatsSink(), run_dir), HISTORY)
    for bad in ("text", {**state, "size": -1}, {**state, "report": {"block": 3}}):
        assert opened(StatsSink(), run_dir, bad).wants_all_again
    (run_dir / "Stats").unlink()
    assert opened(StatsSink(), run_dir, state).wants_all_again


def test_a_link_is_not_written_through(run_dir, tmp_path):
    run_dir.mkdir(parents=True)
    (run_dir / "Stats").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(LogError, match="links are not followed"):
        stats(run_dir, HISTORY)
    assert not (tmp_path / "elsewhere").exists()
