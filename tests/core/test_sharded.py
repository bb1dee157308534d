"""Sharded checkpoints under real torchrun jobs. Each launch runs many scenarios of support.sharded."""

import hashlib
import pickle
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import tracker
from support import sharded
from support.jobs import Crash, points
from support.processes import cli
from support.torchrun import torchrun
from tracker import checkpoints
from tracker._checkpoints import loading
from tracker._cli import cli as commands
from tracker._state.trained import changed_in
from tracker.errors import CheckpointError

GOLDEN = Path(__file__).parents[1] / "golden" / "format-2" / "sharded"
EXACT = ("crashed", "signalled", "damaged", "rewound", "forked", "killed_in_mid_save")


def launch(folder, ranks, *scenarios, fails=False):
    codes, output = torchrun(sharded.__file__, (folder, *scenarios), ranks=ranks)
    assert any(codes) == fails, output
    return output


def results(folder, scenario, ranks=2):
    return [torch.load(folder / f"{scenario}-{rank}.pt") for rank in range(ranks)]


def events(run_dir, kind):
    return [event for event in tracker.load(run_dir).events() if event.type == kind]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def saved(run_dir, which):
    """A checkpoint in the form of ``sharded.whole``, read with no process group."""
    states = checkpoints.read(run_dir, which)
    moments = states["optimizer"]["state"]
    return states["model"] | {f"{i}.{k}": v for i in moments for k, v in moments[i].items()}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    shutil.copytree(GOLDEN, folder / "resharded-golden")
    first = (
        "uninterrupted",
        "stopped_at_seven",
        "hybrid",
        "tensor_parallel",
        "summaries",
        "slow_steps",
        "frozen",
        "rotten",
        "lora",
        "at_a_url",
    )
    launch(folder, 2, *first, *EXACT, fails=True)
    shutil.copytree(folder / "killed_in_mid_save", folder / "after the kill", ignore=_pipes)
    errors = ("separate_disks", "one_rank_tracks", "unwritable_shard")
    launch(folder, 2, "killed_in_mid_save", "resharded-golden", *errors)
    return folder


def _pipes(folder, names):
    return [name for name in names if Path(folder, name).is_fifo()]


@pytest.fixture(scope="module")
def three(two, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    shutil.copytree(two / "stopped_at_seven", folder / "resharded-two")
    with suppress(Crash):
        sharded.train(folder / "resharded-plain", None, sharded.at(7, sharded.crash))
    shutil.copytree(folder / "resharded-plain", folder / "plain")
    launch(
        folder,
        3,
        "resharded-two",
        "resharded-plain",
        "stopped_at_seven",
        "uninterrupted",
        "crashed",
    )
    return folder


@pytest.mark.parametrize("scenario", EXACT)
def test_a_sharded_run_resumes_bit_for_bit(two, scenario):
    for found, expected in zip(results(two, scenario), results(two, "uninterrupted"), strict=True):
        assert_equal([found["last"], found["best"]], [expected["last"], expected["best"]])
    assert points(two / scenario) == points(two / "uninterrupted")
    assert not events(two / scenario, "alert")
    resumed_at = {"crashed": 8, "signalled": 7, "damaged": 6, "rewound": 5, "forked": 10}
    assert events(two / scenario, "start")[-1].step == resumed_at.get(scenario, 6)


def test_ranks_with_slow_steps_save_at_the_step_of_a_signal(two):
    assert [each.step for each in checkpoints.kept(two / "slow_steps")] == [2]


def test_three_ranks_resume_bit_for_bit(three):
    pairs = zip(results(three, "crashed", 3), results(three, "uninterrupted", 3), strict=True)
    for found, expected in pairs:
        assert_equal(found["last"], expected["last"])


@pytest.mark.parametrize("scenario", ["hybrid", "tensor_parallel"])
def test_other_dtensor_layouts_resume_too(two, scenario):
    for cut, uninterrupted in results(two, scenario):
        assert_equal(cut["last"], uninterrupted["last"])
    assert events(two / scenario / "cut", "start")[-1].step == 7


def test_a_copy_of_a_shard_is_written_once(two):
    sizes = {Path(e.path).name: e.size for e in checkpoints.find(two / "hybrid/whole").shards}
    assert sizes.get("__1_0.distcp", 0) == 0 < sizes["__0_0.distcp"]


def test_a_rank_that_dies_in_mid_save_leaves_the_checkpoint_before(two):
    assert checkpoints.find(two / "after the kill").step == 6
    assert cli("check", two / "after the kill").returncode == 0


def test_pruning_leaves_only_the_files_of_kept_checkpoints(two):
    for run_dir in (two / "uninterrupted", two / "killed_in_mid_save"):
        kept = checkpoints.kept(run_dir)
        listed = {c.path for c in kept} | {each.path for c in kept for each in c.shards}
        files = (each for each in (run_dir / "checkpoints").rglob("*") if not each.is_dir())
        assert {str(each.relative_to(run_dir)) for each in files} == {
            *listed,
            "checkpoints/index.json",
        }
        assert {c.step for c in kept} == {5, 8, 10, 12}


def test_one_process_reads_whole_plain_tensors(two):
    expected = results(two, "uninterrupted")[0]
    assert tracker.load(two / "uninterrupted").best.step == 8
    assert_equal(saved(two / "uninterrupted", "best"), expected["best"])
    assert_equal(saved(two / "uninterrupted", "final"), expected["last"])
    assert {type(each) for each in saved(two / "uninterrupted", "best").values()} == {torch.Tensor}
    assert not torch.distributed.is_initialized()


def test_torchs_own_tools_read_the_shards(two, tmp_path):
    run_dir = two / "uninterrupted"
    folder = (run_dir / checkpoints.find(run_dir).path).with_suffix(".shards")
    dcp_to_torch_save(folder, tmp_path / "whole.pt")
    assert_equal(
        torch.load(tmp_path / "whole.pt")["model.0.weight"], saved(run_dir, "last")["0.weight"]
    )


@pytest.mark.parametrize("source", ["two", "plain"])
def test_three_ranks_take_over_the_weights_and_the_optimizer(two, three, source):
    before = two / "stopped_at_seven" if source == "two" else three / "plain"
    for found in results(three, f"resharded-{source}", 3):
        assert_equal(found["attached"], saved(before, 6))
    (alert,) = events(three / f"resharded-{source}", "alert")
    assert f"ran on {2 if source == 'two' else 1} ranks and now on 3" in alert.message
    assert [step for step, _ in points(three / f"resharded-{source}")["loss"]] == [*range(1, 13)]


def test_a_pass_that_changes_its_ranks_counts_each_value_once(three, tmp_path):
    shutil.copytree(three / "stopped_at_seven", run_dir := tmp_path / "run")
    found = sharded.train(run_dir, shard=None)
    assert_equal(found["attached"], saved(three / "stopped_at_seven", 6))
    # Steps 5 and 6 ran on the earlier ranks, and steps 7 and 8 on the later ones.
    assert dict(points(run_dir)["train/rank"])[8] == 2 * (0 + 1 + 2) / (6 + 2)
    assert dict(points(three / "resharded-two")["train/rank"])[8] == (2 * 1 + 2 * 3) / (4 + 6)


def test_the_golden_sharded_run_reads_and_resumes(two):
    assert_equal(results(two, "resharded-golden")[0]["attached"], saved(GOLDEN, 6))
    found, expected = (
        results(two, each)[0]["last"] for each in ("resharded-golden", "uninterrupted")
    )
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("separate_disks", "rank 1 cannot see the files .* storage that all nodes share"),
        ("one_rank_tracks", "every rank must track"),
        ("unwritable_shard", "CheckpointError: could not save .*rank 1 could not write"),
    ],
)
def test_what_cannot_work_is_a_clear_error(two, scenario, message):
    for error in results(two, scenario):
        assert re.search(message, error)


def test_a_dtensor_scalar_is_logged_with_its_whole_value(two):
    found, expected = points(two / "summaries/fully"), points(two / "summaries/plain-0")
    assert found["norm"] == [(step, pytest.approx(value)) for step, value in expected["norm"]]


def test_summaries_of_sharded_weights_equal_those_of_plain_ones(two):
    found, expected = points(two / "summaries/fully"), points(two / "summaries/plain-0")
    assert {"summary/weights_l2", "summary/gradient_l2", "summary/tail_95"} <= found.keys()
    for name, curve in expected.items():
        assert dict(found[name]) == pytest.approx(dict(curve), rel=1e-5)
    counts = [
        [(e.name, e.step, e.counts) for e in events(two / "summaries" / each, "histogram")]
        for each in ("fully", "plain-0")
    ]
    assert counts[0] == counts[1] != []


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_reading_shards_runs_no_code_from_the_folder(run_dir, tmp_path):
    shutil.copytree(GOLDEN, run_dir)
    metadata = checkpoints.find(run_dir).shards[-1]
    (run_dir / metadata.path).write_bytes(data := pickle.dumps(Payload(tmp_path / "ran")))
    index = run_dir / "checkpoints/index.json"
    index.write_text(index.read_text().replace(metadata.sha256, hashlib.sha256(data).hexdigest()))
    with pytest.raises(CheckpointError, match="is not data"):
        checkpoints.read(run_dir)
    assert not (tmp_path / "ran").exists()


def test_frozen_shards_are_written_once_and_dcp_still_reads_the_folder(two):
    cut, whole = results(two, "frozen")[0]
    assert_equal(cut, whole)
    run_dir = two / "frozen/cut"
    assert len(list(run_dir.glob("checkpoints/parts/*"))) == 2
    final = checkpoints.find(run_dir, "final")
    assert sum(each.size for each in final.shards) < 100_000
    loaded = {"model.0.weight": torch.empty(1000, 1100)}
    dcp.load(loaded, checkpoint_id=(run_dir / final.path).with_suffix(".shards"), no_dist=True)
    assert_equal(loaded["model.0.weight"], whole["0.weight"])


def test_the_scripts_own_shards_stand_in_for_damaged_parts(two):
    for refusal, is_mended, resumed in results(two, "rotten"):
        assert "is damaged, and the script does not build the same frozen weights" in refusal
        assert_equal(resumed, results(two, "frozen")[0][1])
        assert is_mended


def export_trained(run_dir, output):
    commands.main(
        ["weights", str(run_dir), "--trainable", "-o", str(output)], standalone_mode=False
    )


def test_trainable_weights_of_a_sharded_model_are_those_that_any_rank_changed(two, tmp_path):
    export_trained(two / "frozen/cut", tmp_path / "a")
    whole = results(two, "frozen")[0][1]
    assert_equal(load_file(tmp_path / "a"), {key: whole[key] for key in ("1.weight", "1.bias")})

    state = checkpoints.read(two / "frozen/cut", "final")["model"]
    ranks = loading.read(two / "frozen/cut", checkpoints.find(two / "frozen/cut"))["ranks"]
    initial = [each["trained"]["initial"]["model"] for each in ranks]
    state["0.weight"][-1, -1] += 1
    assert changed_in(state, initial).keys() == {"0.weight", "1.weight", "1.bias"}
    assert changed_in(state, initial[:1]) is None


def test_peft_itself_loads_the_adapter_of_a_sharded_model(two, tmp_path):
    import peft

    export_trained(two / "lora", tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(sharded.lora_base(), tmp_path / "adapter")
    assert_equal(model(torch.ones(1, 5)), results(two, "lora")[0])


def test_at_a_url_each_node_sends_its_own_shards(two, monkeypatch):
    whole, folder = results(two, "frozen")[0][1], two / "at_a_url"
    assert_equal(results(two, "at_a_url")[0], whole)
    monkeypatch.setenv("TRACKER_CACHE", str(folder / "reader"))
    url = f"file://{folder}/store"
    assert [each.step for each in tracker.load(url).resumes] == [3]
    assert_equal(saved(url, "final"), whole)
    for rank in (0, 1):
        own = {path.name.partition("__")[2] for path in folder.glob(f"disk-*-{rank}/**/*.distcp")}
        assert own == {f"{rank}_0.distcp"}
    listed = {part.path for each in checkpoints.kept(url) for part in each.parts}
    stored = {str(path.relative_to(folder / "store")) for path in folder.glob("store/**/*.distcp")}
    assert stored == listed
