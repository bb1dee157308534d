import itertools
import math
import pickle
import threading
import time
from typing import Literal

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tracker
from support.jobs import points
from support.processes import python
from tracker import errors, events
from tracker._run.recording.sums import Sums


def start(run_dir, **options):
    return tracker.start(run_dir, plugins=[], **options)


def of_type(run_dir, cls):
    return [event for event in tracker.load(run_dir).events() if isinstance(event, cls)]


def test_calls_count_from_one_until_a_step_is_given(run_dir):
    with start(run_dir) as run:
        run.log(a=1.0)
        run.log({"a": 2, "step": 7, "n": 8})
        run.log(a=3, step=10)
        run.log(b=4)
    assert points(run_dir) == {
        "a": [(1, 1), (2, 2), (10, 3)],
        "step": [(2, 7)],
        "n": [(2, 8)],
        "b": [(10, 4)],
    }


def test_passes_record_weighted_means(run_dir):
    with start(run_dir) as run:
        run.log(before=1.0)
        for _ in run.epochs(2):
            for loss, n in run.steps([(1.0, 10), (0.0, 30)]):
                run.log(loss=loss, n=n)
            for loss, n in run.steps([(2.0, 1), (math.nan, 0), (6.0, 3)], phase="valid"):
                run.log(loss=loss, n=n)
            assert run.last_pass.means == {"loss": 5.0}
    assert points(run_dir) == {
        "before": [(1, 1)],
        "loss": [(1, 1), (2, 0), (3, 1), (4, 0)],
        "train/loss": [(2, 0.25), (4, 0.25)],
        "valid/loss": [(2, 5), (4, 5)],
    }
    assert [(e.epoch, e.step) for e in of_type(run_dir, events.EpochEnd)] == [(1, 2), (2, 4)]


@pytest.mark.parametrize("batches", [range(7), iter(range(7))], ids=["sized", "iterator"])
def test_a_step_is_accumulate_batches_and_fewer_at_the_end(run_dir, batches):
    with start(run_dir) as run:
        seen = [(run.step, run.update_due) for _ in run.steps(batches, accumulate=3)]
    assert [step for step, _ in seen] == [1, 1, 1, 2, 2, 2, 3]
    assert [index for index, (_, due) in enumerate(seen) if due] == [2, 5, 6]


def test_limit_and_until_take_no_batch_too_many(run_dir):
    stream = itertools.count()
    with start(run_dir) as run:
        assert list(run.steps(stream, limit=3)) == [0, 1, 2]
        assert list(run.steps(stream, until=5)) == [3, 4]
        assert list(run.steps(stream, until=5)) == []
        assert run.step == 5


def test_a_nested_pass_pauses_the_outer_means_and_timers(run_dir):
    began = time.perf_counter()
    with start(run_dir) as run:
        for value in run.steps([1.0, 3.0]):
            for _ in run.steps([0], "valid"):
                time.sleep(0.1)
                run.log(loss=100.0)
            run.log(loss=value)
    elapsed = time.perf_counter() - began
    assert points(run_dir)["train/loss"] == [(2, 2)]
    assert points(run_dir)["valid/loss"] == [(1, 100), (2, 100)]
    assert of_type(run_dir, events.PassEnd)[-1].seconds <= elapsed - 0.2


@pytest.mark.parametrize("held", [False, True])
def test_a_pass_left_by_break_counts_its_last_step(run_dir, held):
    kept = []
    with start(run_dir) as run:
        for _ in range(2):
            kept.append(run.steps([1.0, 3.0, 100.0]))
            for value in kept[-1] if held else kept.pop():
                run.log(loss=value)
                if value == 3:
                    break
    assert points(run_dir)["train/loss"] == [(2, 2), (4, 2)]
    assert [end.steps for end in of_type(run_dir, events.PassEnd)] == [2, 2]


@pytest.mark.parametrize(("steps", "expected"), [((10, 20), [10, 20]), ((None, None), [1, 2])])
def test_a_loop_that_keeps_its_own_step_can_still_validate_in_passes(run_dir, steps, expected):
    with start(run_dir) as run:
        for step in steps:
            run.log(loss=1.0, step=step)
            for _ in run.steps(range(3), "valid"):
                run.log(loss=2.0)
    assert points(run_dir)["valid/loss"] == [(step, 2) for step in expected]


def test_a_stop_ends_training_but_the_epoch_is_still_validated(run_dir):
    with start(run_dir) as run:
        for _ in run.epochs(5):
            for _ in run.steps(range(10)):
                if run.step == 13:
                    run.request_stop()
            for _ in run.steps(range(2), "valid"):
                run.log(loss=1.0)
    assert run.stopped
    assert points(run_dir)["valid/loss"] == [(10, 1), (13, 1)]
    assert tracker.load(run_dir).status == "finished"


def test_a_plain_loop_can_set_the_step_and_see_a_stop(run_dir):
    with start(run_dir) as run:
        run.log(step=7)
        run.log(a=1.0)
        assert not run.stopped
        run.request_stop()
        assert run.stopped
    assert points(run_dir) == {"a": [(7, 1)]}


def test_wandbs_commit_is_a_metric_and_is_pointed_out(run_dir, caplog):
    with start(run_dir) as run:
        run.log({"loss": 1.0}, commit=False)
    assert points(run_dir) == {"loss": [(1, 1)], "commit": [(1, 0)]}
    assert "no commit option" in caplog.text


def test_near_misses_are_pointed_out_once(run_dir, caplog):
    with start(run_dir) as run:
        for _ in range(2):
            for _ in run.epochs(2):
                list(run.steps([0], "training"))
                list(run.steps([0], "val"))
    hints = ["only 'train' does", "n is the run's total"]
    assert [caplog.text.count(hint) for hint in hints] == [1, 1]
    assert len(caplog.messages) == 2


def test_every_kind_of_number(run_dir):
    values = {
        "int": 3,
        "bool": True,
        "float32": np.float32(0.5),
        "numpy_bool": np.bool_(True),
        "array": np.array([[2.0]]),
        "grad": torch.tensor(1.5, requires_grad=True) * 2,
        "bfloat16": torch.tensor([0.25], dtype=torch.bfloat16),
        "huge": 10**400,
    }
    with start(run_dir) as run:
        run.log(values, n=torch.tensor(2), step=np.int64(4))
    assert [p for (p,) in points(run_dir).values()] == [
        (4, value) for value in (3, 1, 0.5, 1, 2, 3, 0.25, math.inf)
    ]


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ("0.5", "log_text"),
        (torch.zeros(3), "mean"),
        (np.zeros(2), "mean"),
        ([1.0, 2.0], "one number"),
        (1j, "one number"),
    ],
)
def test_what_is_not_a_number_is_an_error_at_the_first_call(run_dir, value, advice):
    with start(run_dir) as run:
        with pytest.raises(errors.MetricError, match=f"'odd'.*{advice}"):
            run.log(good=1.0, odd=value)
        run.log(good=2.0)
    assert points(run_dir) == {"good": [(1, 2)]}


@pytest.mark.parametrize(
    "call",
    [
        lambda run: run.log(0.5),
        lambda run: run.log({1.5: 0.5}),
        lambda run: run.log({"\ud800": 0.5}),
        lambda run: run.log(a=1, n=-1),
        lambda run: run.log(a=1, n=math.nan),
        lambda run: run.log(a=1, step=1.5),
        lambda run: run.log(a=1, step=2**63),
        lambda run: run.steps(5),
        lambda run: run.steps([], accumulate=0),
        lambda run: run.epochs("3"),
        lambda run: run.attach(counter=3),
        lambda run: run.emit(events.End(status="finished")),
        lambda run: run.log_text("big", "x" * 2**24),
        lambda run: run.log_image("batch", torch.zeros(2, 2, 3, 8, 8)),
        lambda run: run.log_artifact("/no/such/file"),
        lambda run: pickle.dumps(run),
    ],
)
def test_bad_arguments_are_usage_errors_that_leave_the_run_usable(run_dir, call):
    with start(run_dir) as run:
        with pytest.raises(errors.UsageError):
            call(run)
        run.log(a=1.0, step=1)
    assert points(run_dir) == {"a": [(1, 1)]}


def test_media_are_content_addressed_and_survive_a_move(run_dir, tmp_path):
    (tmp_path / "notes" / "deep").mkdir(parents=True)
    for name in ("a.txt", "deep/b.txt"):
        (tmp_path / "notes" / name).write_text("same")
    red = torch.zeros(3, 2, 5)
    red[0] = 1
    with start(run_dir) as run:
        run.log_image("tensor", red)
        run.log_image("array", red.permute(1, 2, 0).numpy(), step=9)
        run.log_artifact(tmp_path / "notes")
        run.log_histogram("h", [0.0, 1.0, 1.0, 4.0, math.nan], bins=2)
    moved = run_dir.rename(tmp_path / "moved")
    first, second = of_type(moved, events.Image)
    assert (first.path, first.width, first.height, second.step) == (second.path, 5, 2, 9)
    assert PIL.Image.open(moved / first.path).getpixel((4, 1)) == (255, 0, 0)
    kept = {e.name: (moved / e.path).read_text() for e in of_type(moved, events.Artifact)}
    assert kept == {"notes/a.txt": "same", "notes/deep/b.txt": "same"}
    assert len(list((moved / "media").iterdir())) == 2
    (h,) = of_type(moved, events.Histogram)
    assert (h.edges, h.counts, h.sum, h.sum_squares, h.non_finite) == ([0, 2, 4], [3, 1], 6, 18, 1)


class Confusion(events.Event):
    type: Literal["test.confusion"] = "test.confusion"
    matrix: list[list[float]]


def test_a_users_event_round_trips_and_is_unknown_elsewhere(run_dir):
    with start(run_dir) as run:
        run.log(a=1, step=3)
        run.emit(Confusion(matrix=[[1, math.inf]]))
    (event,) = of_type(run_dir, Confusion)
    assert (event.step, event.matrix) == (3, [[1, math.inf]])
    code = "import sys, tracker; e = list(tracker.load(sys.argv[1]).events())[-2]"
    assert (
        python(code + "; print(type(e).__name__, e.matrix[0][0])", run_dir).stdout
        == "Unknown 1.0\n"
    )


def test_events_are_frozen_and_built_in_types_are_reserved():
    with pytest.raises(ValueError, match="frozen"):
        events.Note(text="a").text = "b"
    with pytest.raises(errors.UsageError, match="built in"):

        class Mine(events.Event):
            type: Literal["note"] = "note"


def test_tags_notes_and_status(run_dir):
    run = start(run_dir)
    run.tag("baseline", fold=2, api_key="abc")
    run.note("first try")
    assert tracker.load(run_dir).status == "running"
    run.finish()
    run.finish()
    record = tracker.load(run_dir)
    assert (record.status, record.notes, record.best) == ("finished", ["first try"], None)
    assert record.tags == {"baseline": "", "fold": "2", "api_key": "***"}
    with pytest.raises(errors.UsageError, match="has ended"):
        run.log(a=1)


def test_finish_takes_the_exception_that_ended_the_run(run_dir):
    start(run_dir).finish(ValueError("bad batch"))
    assert [(e.status, e.reason) for e in of_type(run_dir, events.End)] == [
        ("failed", "ValueError: bad batch")
    ]


def test_an_exception_is_stored_and_propagates_unchanged(run_dir):
    error = ZeroDivisionError("see https://me:hunter2@example.org")
    with pytest.raises(ZeroDivisionError) as caught, start(run_dir):
        raise error
    (end,) = of_type(run_dir, events.End)
    assert caught.value is error
    assert end.status == "failed"
    assert "raise error" in end.traceback
    assert "hunter2" not in end.traceback + end.reason


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", "finished"),
        ("1 / 0", "failed"),
        ("raise KeyboardInterrupt", "killed"),
        ("[sys.exit(1) for _ in run.epochs(2)]", "killed"),
    ],
)
def test_a_run_that_is_never_finished_ends_with_its_process(run_dir, ending, status):
    opening = "import sys, tracker; run = tracker.start(sys.argv[1], plugins=[])"
    python(f"{opening}; {ending}", run_dir)
    assert [end.status for end in of_type(run_dir, events.End)] == [status]


def test_no_folder_means_a_new_one_under_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tracker.start(plugins=[]) as one, tracker.start(plugins=[]) as two:
        one.log(a=1)
        two.log(a=2)
    assert one.dir.parent == two.dir.parent == tmp_path / "runs"
    assert (points(one.dir), points(two.dir)) == ({"a": [(1, 1)]}, {"a": [(1, 2)]})


def test_threads_lose_nothing(run_dir):
    with start(run_dir) as run:

        def work(name):
            for value in range(500):
                run.log({name: value})

        threads = [threading.Thread(target=work, args=(str(i),)) for i in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    logged = points(run_dir).values()
    assert all([value for _, value in each] == list(range(500)) for each in logged)
    assert sorted(step for each in logged for step, _ in each) == list(range(1, 2001))


def test_a_monitoring_thread_stays_out_of_validation_means(run_dir):
    with start(run_dir) as run:
        for _ in run.steps([0], "valid"):
            thread = threading.Thread(target=lambda: run.log(heat=70))
            thread.start()
            thread.join()
    assert points(run_dir) == {"heat": [(0, 70)]}


def test_starting_imports_neither_torch_nor_numpy(run_dir):
    code = """
import sys, tracker
with tracker.start(sys.argv[1]) as run:
    run.log(a=1.0)
    print("heavy:", {"torch", "numpy", "mlflow", "tensorboardX"} & set(sys.modules))
"""
    assert "heavy: set()" in python(code, run_dir).stdout


@given(
    st.lists(
        st.tuples(st.dictionaries(st.sampled_from("abc"), st.integers(-9, 9)), st.integers(0, 5)),
        max_size=6,
    ),
    st.sampled_from([1, 2, 40, 900]),
    st.integers(0, 2000),
)
def test_sums_match_the_definition_wherever_they_are_saved_and_restored(calls, repeats, cut):
    calls, sums = [call for call in calls for _ in range(repeats)], Sums()
    for index, (values, n) in enumerate(calls):
        sums = Sums(sums.saved()) if index == cut else sums
        sums.add(values, n)
    weighed = [(name, value, n) for values, n in calls for name, value in values.items() if n]
    assert sums.totals() == {
        key: (
            sum(value * n for name, value, n in weighed if name == key),
            sum(n for name, _, n in weighed if name == key),
        )
        for key, _, _ in weighed
    }


def test_a_dict_that_is_reused_is_not_read_later(run_dir):
    values = {}
    with start(run_dir) as run:
        for loss in run.steps([1.0, 3.0]):
            values["loss"] = loss
            run.log(values)
    assert points(run_dir)["train/loss"] == [(2, 2)]
