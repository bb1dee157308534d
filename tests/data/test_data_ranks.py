"""One real torchrun job of two ranks, which runs the scenarios of support.ranked_data."""

import numpy as np
import pytest
import torch

from support import ranked_data
from support.fitting import assert_identical, events, points
from support.loading import indices, record
from support.torchrun import torchrun

pytestmark = pytest.mark.xdist_group("data ranks")
SCENARIOS = (
    *("begun", "uneven_streams", "same_weights", "same_weights_copied", "resumed", "transfer"),
    *("own_sharding", "single_samples", "refused"),
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    codes, output = torchrun(ranked_data.__file__, (folder, *SCENARIOS), ranks=2)
    assert codes == [0], output
    (folder / "output").write_text(output)
    return folder


def results(job, scenario):
    return [torch.load(job / f"{scenario}-{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, ranked_data.same_weights(folder)


@pytest.mark.parametrize("scenario", ["same_weights", "same_weights_copied"])
@pytest.mark.parametrize("case", ranked_data.SAME)
def test_shards_and_copies_reach_the_weights_and_means_of_one_process(job, alone, scenario, case):
    folder, weights = alone
    for rank in results(job, scenario):
        torch.testing.assert_close(rank[case], weights[case], rtol=0, atol=1e-6)
    one, many = points(folder / case), points(job / scenario / case)
    means = [name for name in one if name.startswith(("train/", "valid/", "test/"))]
    assert {"train/loss", "valid/loss", "test/loss"} <= set(means)
    for name in means:
        np.testing.assert_allclose(many[name], one[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("case", ranked_data.RESUMED)
def test_a_sharded_fit_resumes_bit_for_bit(job, case):
    for rank in results(job, "resumed"):
        assert_identical(*rank[case])
    cut, whole = (job / "resumed" / f"{case}-{name}" for name in ("cut", "whole"))
    assert points(cut) == points(whole)
    assert [start.step for start in events(cut, "start")] == [0, 2, 4]
    assert not events(cut, "alert")


def test_a_sharded_fit_takes_the_weights_of_another(job):
    for rank in results(job, "transfer"):
        assert_identical(*rank)


def test_a_model_that_is_sharded_already_trains_with_its_own_optimizer(job):
    before, after = results(job, "own_sharding")[0]
    assert not any(torch.equal(before[name], after[name]) for name in before)


def test_what_cannot_be_sharded_is_refused(job):
    cures = ("call fully_shard", "shape (1,)", "sparse=False", "the plain model", "shard=True")
    for message, cure in zip(results(job, "refused")[0], cures, strict=True):
        assert cure in message


def test_uneven_streams_end_together_and_resume_exactly(job):
    for whole, cut in results(job, "uneven_streams"):
        assert indices(whole.values()) == [*range(6)] * 2
        assert cut == whole
    assert "one rank's stream ended first" in (job / "output").read_text()


@pytest.mark.parametrize("name", ranked_data.LOADERS)
def test_one_process_goes_on_with_the_samples_that_two_had_not_used(job, name):
    used = [rank[name][1, batch] for rank in results(job, "begun") for batch in range(3)]
    rest = record(job / "begun" / name, ranked_data.LOADERS[name], epochs=1)
    assert sorted(indices([*used, *rest.values()])) == list(range(29))


def test_a_training_pass_ends_at_the_same_batch_on_all_ranks(job):
    assert [indices(rank.values()) for rank in results(job, "single_samples")] == [[0, 2], [1, 3]]
