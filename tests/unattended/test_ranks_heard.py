"""What ranks other than 0 record reaches the run, in a job of any size."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import tracker
from support.torchrun import torchrun
from support.unattended import Job
from tracker._run.distributed import gloo
from tracker._run.recording.rank_values import merge, pack
from tracker.errors import RankError
from tracker.events import Metrics

SCRIPT = """
import math, sys, torch.distributed as dist, tracker
dist.init_process_group("gloo")
with tracker.start(sys.argv[1] + "/loops", plugins=["alerts"]) as run:
    for _ in run.steps(range(30)):
        loss = math.nan if (run.rank, run.step) == (2, 7) else run.step + run.rank
        run.log(loss=loss, lr=0.1, n=1 + run.rank)
        run.log_text("greeting", "the same on all ranks")
        if loss != loss:
            run.log_text("bad_batch", "this one")
        if run.rank == 1 and run.step > 25:
            run.log(last_stage=5.0)
    run.emit(tracker.events.Alert(kind="mine", message="all say this"))
    if run.rank:
        run.emit(tracker.events.Alert(kind="theirs", message="rank 0 does not"))
with tracker.start(sys.argv[1] + "/calls", plugins=[]) as run:
    for step in range(1200):
        run.log(val_loss=float(run.rank))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (script := (folder := tmp_path_factory.mktemp("heard")) / "job.py").write_text(SCRIPT)
    codes, output = torchrun(script, [folder], ranks=3)
    assert codes == [0], output
    return folder


def test_names_on_which_ranks_differ_get_a_weighted_mean_and_their_extremes(folder):
    record = tracker.load(folder / "loops")
    mean, low, high = (record.metric(f"ranks/loss/{kind}") for kind in ("mean", "min", "max"))
    assert mean.steps == [*range(1, 31)]
    assert (mean.values[9], low.values[9], high.values[9]) == ((10 + 22 + 36) / 6, 10, 12)
    assert math.isnan(mean.values[6])
    assert record.metric("loss").values[6] == 7
    assert record.metric("ranks/last_stage/mean").steps == [*range(26, 31)]
    assert not [name for name in record.names if name.startswith("ranks/lr")]
    extremes = {each.step: each for each in record.events() if each.type == "extremes"}
    assert (extremes[10].lowest, extremes[10].highest) == ({"loss": 0}, {"loss": 2})


def test_their_texts_and_alerts_name_the_rank_and_repeat_nothing(folder):
    events = list(tracker.load(folder / "loops").events())
    texts = [(each.name, each.step) for each in events if each.type == "text"]
    assert [each for each in texts if each[0] != "greeting"] == [("ranks/bad_batch/2", 7)]
    alerts = {each.kind: each for each in events if each.type == "alert"}
    assert len(alerts) == sum(each.type == "alert" for each in events)
    assert (alerts["non_finite"].step, alerts["non_finite"].rank) == (7, 2)
    assert alerts["non_finite"].message == "rank 2: train loss was nan"
    assert alerts["theirs"].message == "rank 1: rank 0 does not (and on 1 more)"
    assert alerts["end"].level == "error"


def test_a_script_without_loops_has_them_too_and_they_are_no_goal(folder):
    record = tracker.load(folder / "calls")
    assert record.metric("ranks/val_loss/mean").values == [1.0] * 1200
    assert tracker.load_runs(folder / "calls")["goal"].tolist() == ["val_loss"]


CALL = st.tuples(
    st.integers(0, 3),
    st.integers(1, 6),
    st.sampled_from("ab"),
    st.integers(0, 2),
    st.integers(0, 3),
)


@given(st.lists(CALL, max_size=40), st.integers(0, 6))
def test_the_series_match_their_definition_wherever_a_boundary_falls(calls, boundary):
    found, differing = {}, set()
    for steps in (range(boundary + 1), range(boundary + 1, 7)):
        rows = [
            row
            for rank, step, name, value, n in calls
            for row in pack(rank, [Metrics(step=step, values={name: value}, n=n)])
            if step in steps
        ]
        for event in merge(rows, differing) if rows else ():
            found |= {(k, event.step): v for k, v in getattr(event, "values", {}).items()}

    def mean(pairs):
        return sum(value * n for value, n in pairs) / sum(n for _, n in pairs)

    expected = {}
    for name in "ab":
        has_differed = False
        for step in range(1, 7):
            by_rank = {}
            for rank, *_, value, n in (c for c in calls if c[1:3] == (step, name) and c[4]):
                by_rank.setdefault(rank, []).append((value, n))
            means = [mean(pairs) for pairs in by_rank.values()]
            has_differed |= len(set(means)) > 1 or bool(by_rank and 0 not in by_rank)
            if has_differed and by_rank:
                numbers = (
                    mean([p for each in by_rank.values() for p in each]),
                    min(means),
                    max(means),
                )
                for kind, number in zip(("mean", "min", "max"), numbers, strict=True):
                    expected[f"ranks/{name}/{kind}", step] = number
    assert found == pytest.approx(expected)


def test_a_straggler_is_named_with_its_cost_although_ddp_evens_out_the_steps(tmp_path):
    job = Job(tmp_path, "--nproc 2", "--pause=0.03", "--lag=0.09", "--steps=25")
    assert job.wait() == 0, job.output
    (alert,) = [each for each in job.events("alert") if each.kind == "straggler"]
    assert alert.rank == 1
    assert 30 < int(alert.message.split("costs the job ")[1].split("%")[0]) < 90


@pytest.fixture
def tree(monkeypatch):
    """Runs a function on seven ranks in three levels, which are threads with real gloo links."""
    monkeypatch.setattr(gloo, "CHILDREN", 2)
    store = dist.HashStore()

    def on_rank(work, rank):
        group = dist.ProcessGroupGloo(store, rank, 7, timedelta(seconds=60))
        ranks, status = gloo.GlooRanks(group, "", 60), "finished"
        try:
            return work(ranks)
        except (RankError, ZeroDivisionError) as error:
            status = "failed"
            return str(error)
        finally:
            ranks.close(status, "")

    def run(work):
        with ThreadPoolExecutor(7) as pool:
            return list(pool.map(on_rank, [work] * 7, range(7)))

    return run


def test_a_tree_of_ranks_agrees_collects_and_carries_attachments(tree):
    def work(ranks):
        ranks.attach_to_messages(iter([f"from {ranks.rank}", *[None] * 9]).__next__)
        agreed, attached = ranks.agree("first", ranks.rank, list), ranks.attachments()
        collected = ranks.collect(ranks.rank * 10)
        ranks.agree("last", None, list)
        return agreed, sorted(attached), collected

    first, *others = tree(work)
    assert first == ([*range(7)], [f"from {n}" for n in range(1, 7)], [*range(0, 70, 10)])
    assert others == [([*range(7)], [], [])] * 6


def test_all_of_a_tree_get_the_same_answers_when_one_rank_leaves_a_pass(tree):
    def work(ranks):
        answers = []
        for serial in range(1, 30):
            for step in range(2 if ranks.rank == serial % 7 else 4):
                answers += filter(None, [ranks.agree_in_pass(serial, f"step {step}", 1, sum)])
            ranks.leave_pass(serial)
            ranks.agree("the end of the pass", None, list)
        return answers

    assert tree(work) == [[7] * 2 * 29] * 7


def test_the_failure_of_a_leaf_is_named_on_every_rank(tree):
    connected = threading.Barrier(7)

    def work(ranks):
        connected.wait()
        return ranks.agree("step 3", 1 / (ranks.rank - 5), list)

    messages = tree(work)
    assert all(message.startswith("rank 5 failed") for message in messages[:5] + messages[6:])
