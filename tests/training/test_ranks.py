"""Real torchrun jobs on gloo. Starting one is slow, so each runs many scenarios of support.ranked."""

import shutil

import numpy as np
import pytest
import torch

import tracker
from support import ranked
from support.fitting import assert_identical, events, points
from support.torchrun import torchrun

pytestmark = pytest.mark.xdist_group("ranks")


class Job:
    """What one launch left behind: a folder for each node."""

    def __init__(self, size, *folders):
        self.size, self.folders = size, folders

    def launch(self, *scenarios, fails=False):
        nodes = [(folder, *scenarios) for folder in self.folders]
        codes, self.output = torchrun(ranked.__file__, *nodes, ranks=self.size // len(nodes))
        assert any(codes) == fails, self.output
        assert f"rank 0: {scenarios[-1]}" in self.output, self.output
        return self

    def dir(self, scenario):
        return self.folders[0] / scenario

    def results(self, scenario):
        files = [
            file for folder in self.folders for file in sorted(folder.glob(f"{scenario}-?.pt"))
        ]
        assert len(files) == self.size, self.output
        return [torch.load(file) for file in files]

    def end(self, scenario):
        return events(self.dir(scenario), "end")[-1]


# own_whole is first, so that tracker.start comes before init_process_group.
EVERYWHERE = (
    "own_whole",
    "same_weights",
    "one_third",
    "fit_whole",
    "fit_crashed",
    "own_uneven",
    "transfer",
)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Rank 1 is killed in ``fit``, and then in the user's own loop. The same command follows each."""
    job = Job(3, tmp_path_factory.mktemp("three"))
    more = (
        "workers_whole",
        "workers_crashed",
        "sparse_whole",
        "sparse_crashed",
        "early_stop",
        "own_stopped",
        "own_signalled",
        "plain_ddp",
        "own_uneven_resumed",
    )
    job.launch(*EVERYWHERE, *more, "straggler", "one_fails", "refused", "fit_killed", fails=True)
    job.death = job.end("fit_killed")
    shutil.copytree(job.dir("fit_killed"), job.dir("shrunk"))
    job.launch("fit_killed", "own_killed", fails=True)
    job.own_death = job.end("own_killed")
    return job.launch("own_killed", "astray", "silent")


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """Two nodes of one rank, each with a folder of its own."""
    folders = [tmp_path_factory.mktemp(name) for name in ("node0", "node1")]
    return Job(2, *folders).launch(*EVERYWHERE)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, ranked.same_weights(folder)


@pytest.fixture(params=["two", "three"])
def job(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("case", ranked.SAME)
def test_any_number_of_ranks_reaches_the_same_weights_and_means(job, alone, case):
    folder, weights = alone
    for rank in job.results("same_weights"):
        torch.testing.assert_close(rank[case], weights[case], rtol=0, atol=1e-6)
    one, many = points(folder / case), points(job.dir("same_weights") / case)
    means = [name for name in one if "/" in name]
    assert {"train/loss", "valid/loss", "test/loss"} <= set(means)
    for name in means:
        np.testing.assert_allclose(many[name], one[name], atol=1e-5, err_msg=name)
    assert [step for step, _ in many["loss"]] == list(range(1, 9))


def test_every_sample_counts_once(job):
    ends = events(job.dir("same_weights") / "plain", "pass_end")
    assert {(end.phase, end.weights["loss"]) for end in ends} == {
        ("train", 25),
        ("valid", 11),
        ("test", 11),
    }


def test_saved_predictions_are_in_the_order_of_the_dataset(job):
    folder = job.dir("same_weights") / "scored"
    saved = np.load(folder / events(folder, "artifact")[-1].path)
    assert saved["target"].tolist() == ranked.blobs(11, 1, torch.float64).tensors[1].tolist()


def test_samples_scoring_one_zero_zero_give_a_third(job):
    found = points(job.dir("one_third"))
    assert found["valid/accuracy"] == found["train/accuracy"] == [(1, 1 / 3)]
    assert found["test/accuracy"] == [(1, 1.0)]  # one sample: the other ranks have none
    assert points(job.dir("own_whole"))["valid/loss"] == [(4, 1 / 3), (8, 1 / 3), (12, 1 / 3)]


def assert_same_training(job, resumed, whole):
    expected = job.results(whole)[0]
    for rank in job.results(resumed):
        assert_identical(rank.get("weights", rank), expected.get("weights", expected))
    assert points(job.dir(resumed)) == points(job.dir(whole))
    assert len(events(job.dir(resumed), "start")) > 1
    assert not events(job.dir(resumed), "alert")
    assert tracker.load(job.dir(resumed)).status == "finished"


def test_fit_resumes_bit_for_bit(job):
    assert_same_training(job, "fit_crashed", "fit_whole")


@pytest.mark.parametrize("having", ["workers", "sparse"])
def test_fit_with_workers_or_sparse_gradients_resumes_bit_for_bit(three, having):
    assert_same_training(three, f"{having}_crashed", f"{having}_whole")


def test_a_killed_rank_is_named_and_the_job_resumes_bit_for_bit(three):
    for death in (three.death, three.own_death):
        assert (death.status, death.reason) == ("failed", "rank 1 died")
    assert_same_training(three, "fit_killed", "fit_whole")
    assert_same_training(three, "own_killed", "own_whole")


def test_one_process_goes_on_from_three_ranks_and_says_it_is_approximate(three):
    ranked.fit_whole(folder := three.dir("shrunk"))
    assert [step for step, _ in points(folder)["loss"]] == list(range(1, 11))
    assert "it ran on 3 ranks and now on 1" in events(folder, "alert")[0].message


def test_a_signal_to_one_rank_saves_and_ends_them_all(three):
    ranks = three.results("own_signalled")
    assert [rank["code"] for rank in ranks] == [143] * 3
    assert ranks[0]["saved"] in (("killed", 5), ("killed", 6))  # at a poll, or else at a decision
    assert_same_training(three, "own_signalled", "own_whole")


def test_all_ranks_make_one_run(job):
    assert {rank["id"] for rank in job.results("own_whole")} == {
        tracker.load(job.dir("own_whole")).id
    }
    assert [start.world_size for start in events(job.dir("own_whole"), "start")] == [job.size]
    found = points(job.dir("own_whole"))
    assert {value for _, value in found["rank"]} == {0}
    assert {value for _, value in found["train/rank"]} == {(job.size - 1) / 2}


def test_the_second_node_needs_no_checkpoint_of_its_own(two):
    assert list(two.folders[0].rglob("checkpoints/*.pt"))
    assert not list(two.folders[1].rglob("checkpoints/*"))


def test_uneven_shards_do_not_hang(job):
    ranks = job.results("own_uneven")
    assert [rank["step"] for rank in ranks] == [15] * job.size
    for rank in ranks:
        assert_identical(rank["weights"], ranks[0]["weights"])
    share_of_rank_1 = {2: 6 / 26, 3: 20 / 26}[job.size]
    assert points(job.dir("own_uneven"))["train/rank"] == [
        (s, share_of_rank_1) for s in (5, 10, 15)
    ]
    assert tracker.checkpoints.find(job.dir("own_uneven"), "final").step == 15


def test_a_resume_that_ddp_would_round_differently_says_so(three):
    (alert,) = events(three.dir("plain_ddp"), "alert")
    assert (alert.kind, "find_unused_parameters" in alert.message) == ("inexact_resume", True)
    assert not events(three.dir("own_signalled"), "alert")


def test_a_resume_after_uneven_shards_is_exact(three):
    for cut, whole in three.results("own_uneven_resumed"):
        assert_identical(cut["weights"], whole["weights"])
    assert not events(three.dir("own_uneven_resumed") / "cut", "alert")


def test_one_ranks_request_stops_them_together(three):
    assert [rank["step"] for rank in three.results("own_stopped")] == [6, 6, 6]
    assert three.end("own_stopped").status == "finished"


def test_early_stop_in_mid_epoch(three):
    assert [step for step, _ in points(three.dir("early_stop"))["valid/loss"]] == [3, 6, 9]
    assert (three.end("early_stop").status, three.end("early_stop").step) == ("finished", 9)


def test_a_transfer_reaches_every_rank(job):
    for source, target in job.results("transfer"):
        assert_identical(source, target)
    assert [step for step, _ in points(job.dir("transfer") / "target")["train/loss"]] == [2, 5]


def test_step_times_by_rank_show_a_straggler(three):
    train, own = events(three.dir("straggler"), "pass_end")
    assert [rank.steps for rank in train.ranks] == [2, 2, 2]
    assert train.ranks[1].seconds >= 0.4
    assert (own.phase, own.means, own.ranks) == ("sample", {"value": 3.0}, [])


def test_a_rank_that_raises_fails_the_run_and_is_named(three):
    errors = three.results("one_fails")
    assert errors[1] == "Crash: out of memory"
    assert all(
        e.startswith("RankError") and "rank 1 failed: Crash: out of memory" in e
        for e in errors[::2]
    )
    assert three.end("one_fails").reason == "rank 1 failed: Crash: out of memory"


def test_ranks_in_different_passes_are_told_so(three):
    assert all(
        "rank 1 is at the end of a 'test' pass" in error for error in three.results("astray")
    )


def test_a_silent_rank_is_named(three):
    assert "rank 1 did not reach" in three.results("silent")[0]
    assert three.end("silent").status == "failed"


def test_every_rank_hears_why_a_run_is_refused(three):
    assert all("is finished" in message for message in three.results("refused"))
