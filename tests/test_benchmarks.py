"""The benchmarks run and report as they should. Nothing here depends on a timing."""

import json
import subprocess
import sys

import pytest
import torch

import tracker
from benchmarks import _models, adapters, browser, fit, gpu, saving, sinks, variables
from benchmarks._figures import Figure, Target, table
from benchmarks._harness import ROOT, Bench, Job, WorkerError


class InProcess(Bench):
    """Spares each job the seconds that a fresh process spends importing torch."""

    def run(self, job, folder=None):
        threads = torch.get_num_threads()
        try:
            return job.function(folder or self.folder(), **job.arguments)
        finally:  # a job expects a process of its own, and other tests follow in this one
            torch.set_num_threads(threads)
            torch.set_flush_denormal(False)


def test_the_command_measures_a_call_without_the_peers(tmp_path):
    saved = tmp_path / "figures.json"
    arguments = ["call", "--quick", "--json", saved, "--peers", tmp_path / "none"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "- Processor: " in done.stdout
    assert "| Mean: tracker, in run.steps " in done.stdout
    assert "their environment: aim, lightning, mlflow" in done.stdout
    figures = json.loads(saved.read_text())["benchmarks"]["call"]["figures"]
    assert [each["values"] for each in figures if "SIGKILL" in each["label"]] == [[250]] * 3
    assert {each["met"] for each in figures} == {None}, "toy sizes are not judged"


def test_a_target_is_judged_on_the_median_of_each_rounds_ratio():
    # The ratios are 3, 2 and 4. The ratio of the medians, 20/10, would meet the target.
    slow = Figure("slow", [3, 20, 400], "ms", Target("≤", 2.5), [1, 10, 100], "floor")
    quick = Figure("quick", [0.01234], "s", Target("<", 0.2))
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in table([slow, quick]).split("\n")
    ]
    assert rows[2:] == [
        ["slow", "20 ms (3 to 400)", "3x (2 to 4)", "floor", "≤ 2.5x", "**missed**"],
        ["quick", "0.0123 s", "", "", "< 0.2 s", "met"],
    ]


def test_contenders_take_turns(tmp_path):
    turns = []

    def take(folder, name):
        turns.append(name)
        return {"turn": len(turns)}

    bench = InProcess(tmp_path, peers={"here": "1"})
    jobs = {
        "a": Job(take, {"name": "a"}),
        "b": Job(take, {"name": "b"}, "here", most_rounds=2),
        "c": Job(take, {"name": "c"}, "elsewhere"),
    }
    assert bench.rounds(3, jobs) == {"a": {"turn": [1, 4, 5]}, "b": {"turn": [2, 3]}}
    assert bench.absent == {"elsewhere"}


def test_a_process_that_fails_gives_its_error_and_no_figure(tmp_path):
    with pytest.raises(WorkerError, match="missing 1 required positional argument: 'steps'"):
        Bench(tmp_path).run(Job(sinks.add_scalars))


def test_fit_runs_at_toy_size(tmp_path):
    labels = [figure.label for figure in fit.measure(InProcess(tmp_path, quick=True))]
    ours = ["fit", "fit, with start and finish", *["fit, taking turns in one process"] * 2]
    assert labels == ["A hand-written loop, no tracking", *ours]


def test_an_adapter_is_measured_beside_its_library_at_toy_size(tmp_path):
    arguments = {"library": "wandb.log, against W&B offline", "seconds": 0.01}
    assert Bench(tmp_path).run(Job(adapters.time_calls, arguments), tmp_path).keys() == {
        "ours",
        "theirs",
    }
    assert len(tracker.load(next(tmp_path.glob("runs/*"))).names) == 10


@pytest.mark.preload()
def test_a_sharded_save_is_measured_at_toy_size(tmp_path):
    arguments = {"name": "tracker", "megabytes": 4, "saves": 1}
    assert Bench(tmp_path).run(Job(saving.lose_time, arguments), tmp_path).keys() == {
        "lost",
        "memory",
    }
    assert tracker.checkpoints.find(tmp_path / "run").shards


def test_a_save_is_measured_beside_large_variables_at_toy_size(tmp_path):
    arguments = {"megabytes": 1, "dataset_megabytes": 1, "items": 100, "saves": 2, "window": 5}
    times = InProcess(tmp_path).run(Job(variables.lose_time, arguments), tmp_path)
    assert times.keys() == {"lost", "held", "entry"}
    assert len(tracker.checkpoints.kept(tmp_path / "run")) == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the benchmark itself runs")
def test_the_gpu_benchmark_runs_on_the_cpu_and_publishes_nothing(tmp_path):
    assert list(gpu.measure(InProcess(tmp_path))) == ["Skipped: there is no CUDA device."]
    # Three loops for each of three models, and the first and later saves of two savers.
    assert list(gpu.measure(InProcess(tmp_path, quick=True)))[1:] == [
        "Its 13 measurements ran on the CPU to check the code, and are not shown."
    ]


def test_the_resnet_has_the_published_size():
    with torch.device("meta"):
        assert sum(each.numel() for each in _models.resnet18().parameters()) == 11_689_512


def test_tensorboard_is_given_the_same_points_as_the_browser_view(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    browser.write(tmp_path, runs=1, lines=20, width=2, names=4)
    record = tracker.load(tmp_path / "runs/run-0")
    reader = EventAccumulator(str(tmp_path / "events/run-0")).Reload()
    for name in record.names:
        assert [each.step for each in reader.Scalars(name)] == record.metric(name).steps
        values = [each.value for each in reader.Scalars(name)]
        assert values == pytest.approx(record.metric(name).values)
