"""Each rank gets its own state back, and what is the same on all is stored once."""

import pytest
import torch

import tracker
from support import own_state
from support.resuming import alerts
from support.torchrun import torchrun

KINDS = ["buffers", "zero", "layers"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    codes, output = torchrun(own_state.__file__, (root,), ranks=2)
    assert codes == [0], output
    return root


@pytest.mark.parametrize("kind", KINDS)
def test_a_signal_to_one_rank_resumes_exactly_on_both_and_is_checked(folder, kind):
    results = [torch.load(folder / f"{kind}-{rank}.pt") for rank in (0, 1)]
    for whole, resumed in results:
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert results[0][0][2] != results[1][0][2]
    assert [each.verdict for each in tracker.load(folder / kind).resumes] == ["reproduced"]
    assert alerts(folder / kind) == []


@pytest.mark.parametrize("kind", ["buffers", "zero"])
def test_what_the_ranks_share_is_stored_once(folder, kind):
    states = tracker.checkpoints.read(folder / kind, "final")
    weights = sum(each.nbytes for each in states["model"].values())
    assert len(states["optimizer"]["state"]) == 8
    assert 3 * weights < tracker.checkpoints.find(folder / kind, "final").size < 3.4 * weights


def test_a_reader_gets_the_layers_of_all_ranks(folder):
    keys = tracker.checkpoints.read(folder / "layers")["model"]
    assert {key.partition(".")[0] for key in keys} == {"stage0", "stage1"}


def test_best_has_the_weights_of_the_best_score_between_two_boundaries(folder):
    record = tracker.load(folder / "buffers")
    curve = record.metric("valid/loss")
    bias = tracker.checkpoints.read(folder / "buffers", "best")["model"]["3.bias"]
    assert (bias - 0.3).abs().item() == record.best.value == min(curve.values)
    assert record.best.step == curve.steps[curve.values.index(min(curve.values))]
