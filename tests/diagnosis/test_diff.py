"""The fingerprint plugin, and ``tracker diff``."""

import json
import random

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import tracker
from support.diagnosis import SAVING, crash, nudge, train
from tracker._cli import cli
from tracker._shared.digests import _sums_on_device
from tracker.events import Fingerprint
from tracker.plugin import Digest

EACH_STEP = {"fingerprint": {"every_steps": 1}}


def diff(*folders):
    done = CliRunner().invoke(cli, ["diff", *map(str, folders), "--json"], catch_exceptions=False)
    found = json.loads(done.output)
    assert done.exit_code == (found["cause"] is not None)
    return found


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("usual") / "a", EACH_STEP, "provenance", epochs=1)
    return folder


def test_an_interrupted_run_does_not_differ_and_an_unused_generator_does_not_count(usual, run_dir):
    random.seed(1234)
    for at in ({12: crash}, {}):
        train(run_dir, EACH_STEP, SAVING, at=at, epochs=1)
    found = diff(usual, run_dir)
    assert (found["step"], found["cause"], found["fingerprints"]) == (None, None, True)
    assert "odd_reading" in found["timings"]


def draw(*_):
    torch.rand(1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"config": {"lr": 1}}, {"step": 0, "cause": "config", "keys": ["lr"]}),
        ({"at": {5: draw}}, {"step": 5, "cause": "rng", "generator": "torch"}),
        ({"at": {6: nudge}}, {"step": 6, "cause": "state", "object": "model"}),
        ({"epochs": 2}, {"step": 21, "cause": "metric"}),
    ],
)
def test_the_first_difference_is_named(usual, run_dir, options, expected):
    train(run_dir, EACH_STEP, **{"epochs": 1} | options)
    assert expected.items() <= diff(usual, run_dir).items()


def test_one_changed_number_in_any_batch_of_a_step_is_found(tmp_path):
    for name, odd in (("a", 0.0), ("b", 1e-30)):
        batches = [{"x": torch.zeros(9), "text": ["a"]} for _ in range(8)]
        batches[4]["x"][3] = odd
        with tracker.start(tmp_path / name, plugins=["fingerprint"]) as run:
            for _ in run.steps(batches, accumulate=2):
                run.log(loss=1.0)
    assert {"step": 3, "cause": "data"}.items() <= diff(tmp_path / "a", tmp_path / "b").items()


def test_without_fingerprints_the_metrics_tell_and_the_environment_is_beside_them(usual, run_dir):
    train(run_dir, "provenance", epochs=1, at={6: nudge})
    packages = run_dir / "provenance/1/packages.txt"
    packages.write_text(packages.read_text() + "apex==0.1\n")
    found = diff(usual, run_dir)
    assert (found["step"], found["cause"], found["fingerprints"]) == (6, "metric", False)
    assert found["environment"]["package.apex"] == '(absent) -> "0.1"'
    assert (
        "part at step 6, in metric"
        in CliRunner().invoke(cli, ["diff", str(usual), str(run_dir)]).output
    )
    assert CliRunner().invoke(cli, ["diff", str(usual), str(run_dir.parent)]).exit_code == 2


@given(st.integers(2, 70), st.sampled_from([torch.float64, torch.bfloat16, torch.int8]), st.data())
def test_a_digest_sees_order_and_sign_and_is_the_same_by_either_way(size, dtype, data):
    values = torch.arange(1, size + 2).to(dtype)[1:]
    i = data.draw(st.integers(1, size - 1))
    swapped = values.clone()
    swapped[[0, i]] = values[[i, 0]]
    digests = [Digest(each).hex() for each in (values, swapped, -values)]
    assert len(set(digests)) == 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tracker._shared.digests._sums_on_host", _sums_on_device)
        assert Digest(values).hex() == digests[0]


def test_a_long_tensor_has_the_same_digest_by_either_way(monkeypatch):
    values = torch.randn(2**19 + 3, generator=torch.Generator().manual_seed(0))
    on_host = Digest(values).hex()
    monkeypatch.setattr("tracker._shared.digests._sums_on_host", _sums_on_device)
    assert Digest(values).hex() == on_host


def test_a_digest_sees_the_same_bits_flipped_in_any_words():
    masks = [-1, -(2**63), 2**31, 2**31 - 2**63, 2**32 - 1, -(2**32), 2**63 - 1, 1]
    places = [torch.tensor([n >> bit & 1 for bit in range(4)]) for n in range(1, 16)]
    for values in (torch.zeros(4, dtype=torch.int64), torch.arange(-4.0, 4).view(torch.int64)):
        changed = [values ^ each * mask for each in places for mask in masks]
        assert len({Digest(each).hex() for each in [values, *changed]}) == len(changed) + 1


def test_digests_of_another_method_are_not_taken_for_a_difference(tmp_path):
    for name, method in {"old": 1, "other": 1, "new": 2}.items():
        with tracker.start(tmp_path / name, plugins=[]) as run:
            run.emit(Fingerprint(step=1, batches=[name], method=method))
    found = diff(tmp_path / "old", tmp_path / "new")
    assert (found["cause"], found["fingerprints"]) == (None, False)
    assert diff(tmp_path / "old", tmp_path / "other")["cause"] == "data"


@pytest.mark.gpu
def test_digests_on_a_gpu_equal_the_cpus_and_never_synchronise():
    values = torch.randn(3, 2**18 + 1)
    on_gpu = values.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        digest = Digest(on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert digest.hex() == Digest(values).hex()
