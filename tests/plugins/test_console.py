"""What the console says, with the loop played by hand so that every time is known."""

import io
import math
import statistics
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from tracker import events
from tracker.plugin import Progress
from tracker_plugins.console import Console
from tracker_plugins.console._meters import Meters


class Loop:
    def __init__(self, *, rank=0, epochs=None, stream=None, state=None, **options):
        self.now, self.epochs, self.stream = 0.0, epochs, stream or io.StringIO()
        self.run = SimpleNamespace(
            rank=rank, dir=Path("runs/a"), step=0, epoch=0, resumed=bool(state), attached={}
        )
        options = Console.Options(**{"interval": 0, **options})
        self.console = Console(options, stream=self.stream, clock=lambda: self.now)
        if state:
            self.console.load_state_dict(state)
        self.console.on_run_start(self.run)

    def log(self, phase=None, n=1, **values):
        self.console.on_log(self.run, events.Metrics(step=self.run.step, values=values, n=n), phase)

    def begin(self, phase, total, **fields):
        return Progress(phase, self.epochs, total, **fields)

    def step(self, progress, seconds=1.0, data=0.0, times=1, **values):
        for _ in range(times):
            self.now += seconds
            self.run.step += progress.phase == "train"
            if values:
                self.log(progress.phase, **values)
            progress.steps += 1
            progress.seconds += seconds
            progress.data_seconds += data
            progress.step_seconds, progress.step_data_seconds = seconds, data
            self.console.on_step(self.run, progress)

    def end(self, progress, ranks=(), weight=1.0, **means):
        times = {name: getattr(progress, name) for name in ("steps", "seconds", "data_seconds")}
        weights = dict.fromkeys(means, weight)
        self.record(
            events.PassEnd(
                phase=progress.phase,
                epoch=self.run.epoch,
                means=means,
                weights=weights,
                ranks=ranks,
                **times,
            )
        )

    def whole_pass(self, phase, steps, seconds):
        progress = self.begin(phase, steps)
        self.step(progress, seconds, times=steps)
        self.end(progress)

    def end_epoch(self, seconds):
        self.record(events.EpochEnd(epoch=self.run.epoch, seconds=seconds, total_seconds=0))
        self.run.epoch += 1

    def record(self, event):
        self.console.on_record(self.run, event)

    def finish(self):
        self.console.on_run_end(self.run, events.End(status="finished"))
        return self.stream.getvalue().splitlines()

    def line(self, start):
        return next(line for line in reversed(self.finish()) if line.startswith(start))


def test_progress_and_a_finished_pass():
    loop = Loop(epochs=3)
    loop.run.epoch = 1
    train = loop.begin("train", 10)
    for loss, n in [(4.0, 1), (1.0, 1), (0.0, 6)]:
        loop.step(train, seconds=2.0, data=0.5, loss=loss, n=n)
    loop.end(train, weight=8, loss=0.625)

    lines = loop.finish()
    assert lines[0] == "run runs/a"
    assert lines[3:] == [
        "epoch 1/3 train 3/10  loss 1 (0.625)  total loss 0  ETA 0:14  run ETA 0:54+  "
        "elapsed 0:06  2.0000 s/step  data 0.5000 s",
        "epoch 1/3 train  loss 0.625  total loss 5  3 steps in 6.00 s  2.0000 s/step  "
        "data 0.5000 s",
        "finished at step 3  elapsed 0:06",
    ]


def test_a_meters_statistics_and_its_own_window_and_format():
    everything = "{value:g} {median:g} {avg:g} {max:g} {global_avg:g} {total:g} {count:g}"
    loop = Loop(meters={"a": {"window": 4, "format": everything}}, format="{median:g}/{max:g}")
    for value, n in [(100, 6), (4, 1), (1, 1), (3, 1), (2, 1)]:
        loop.log(a=value, n=n)
    for value in range(30, 0, -1):
        loop.log(b=value)
    assert loop.line("step ").startswith("step 0  a 2 2 2.5 4 61 610 10  b 10/20  ")


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(
            st.dictionaries(st.sampled_from("abc"), st.integers(-9, 9).map(float)),
            st.sampled_from([1.0, 1.0, 3.0]),
            st.sampled_from([1, 2, 900]),
        ),
        max_size=8,
    )
)
def test_folding_in_bulk_equals_counting_one_by_one(runs):
    calls = [(values, n) for values, n, repeats in runs for _ in range(repeats)]
    meters = Meters(Console.Options())
    for values, n in calls:
        meters.add(values, n)

    assert set(meters.read()) == {name for values, _ in calls for name in values}
    for name, meter in meters.read().items():
        values, weights = zip(*[(row[name], n) for row, n in calls if name in row], strict=True)
        found = meter.statistics()
        assert found["value"] == values[-1]
        assert found["median"] == statistics.median_low(values[-20:])
        assert found["global_avg"] == pytest.approx(statistics.fmean(values, weights))


def test_nan_is_shown_unless_it_has_no_weight():
    loop = Loop(window=3)
    loop.log(a=1.0, b=1.0)
    loop.log(a=math.nan)
    loop.log(b=math.nan, n=0)
    loop.log(a=2.0, b=3.0)
    assert "a nan (nan)  b nan (2)" in loop.line("step ")


def test_many_names_are_cut_but_the_loss_and_chosen_ones_stay():
    loop = Loop(meters={"m900": {}})
    train, values = loop.begin("train", 1), {f"m{i}": 1.0 for i in range(1000)} | {"loss": 2.0}
    loop.step(train, **values)
    loop.end(train, **values)
    progress, ended = loop.finish()[1:3]
    assert all("m900 1" in line and "loss 2" in line for line in (progress, ended))
    assert "m16 " not in progress
    assert "(+983 more)" in ended


@pytest.mark.parametrize(
    ("options", "losses", "shown"),
    [
        ({"perplexity": True}, [1.0, 3.0], "perplexity 7.389"),
        ({"perplexity": True}, [0.0, 0.0], "perplexity 1 "),
        ({"perplexity": "loss"}, [1000.0, 1000.0], "perplexity inf"),
        ({"psnr": True}, [0.001, 0.019], "PSNR 20.00 dB"),
        ({"psnr": True, "peak": 255}, [1.0, 1.0], "PSNR 48.13 dB"),
        ({"psnr": True}, [0.0, 0.0], "PSNR inf dB"),
    ],
)
def test_derived_values_come_from_the_mean(options, losses, shown):
    loop = Loop(**options)
    valid = loop.begin("valid", 2)
    for loss in losses:
        loop.step(valid, loss=loss)
    loop.end(valid, loss=sum(losses) / 2)
    progress, ended = loop.finish()[2:4]
    assert shown in progress
    assert shown in ended


def test_piped_lines_come_at_the_interval_with_its_total_loss():
    loop = Loop(interval=10)
    loop.step(loop.begin("train", 100), seconds=2.0, times=12, loss=0.5, n=4)
    lines = loop.finish()[1:-1]
    assert [line.split("  ")[0] for line in lines] == ["train 5/100", "train 10/100"]
    assert all("total loss 10 " in line for line in lines)


def test_an_iterable_without_a_length_has_no_eta():
    loop = Loop(epochs=2)
    loop.run.epoch = 1
    loop.step(loop.begin("train", None), times=3, loss=1.0)
    assert "ETA" not in loop.line("epoch 1/2 train 3  loss 1 (1)")


def test_the_runs_eta_includes_validation():
    loop = Loop(epochs=3)
    loop.run.epoch = 1
    for _ in range(2):
        loop.whole_pass("train", steps=10, seconds=1.0)
        loop.whole_pass("valid", steps=5, seconds=2.0)
        loop.end_epoch(seconds=23.0)  # 3 s outside any pass

    assert "run ETA 0:46+" in loop.line("epoch 1/3 valid 2/5")  # 6 + 2 * 20
    assert "run ETA 0:46" in loop.line("epoch 1/3 done")
    assert "  ETA 0:06  run ETA 0:42  " in loop.line("epoch 2/3 train 4/10")  # 6 + 13 + 23
    assert "  ETA 0:06  run ETA 0:32  " in loop.line("epoch 2/3 valid 2/5")  # 6 + 3 + 23


def test_a_nested_pass_has_its_own_meters_and_counts_in_the_eta():
    loop = Loop(epochs=1)
    loop.run.epoch = 1
    train, valid = loop.begin("train", 20), loop.begin("valid", 2)
    loop.step(train, times=9, loss=1.0)
    loop.step(valid, seconds=5.0, loss=7.0)
    loop.log("train", loss=1.0)  # a late value from a device
    loop.step(valid, seconds=5.0, loss=7.0)
    loop.end(valid, loss=7.0)
    loop.step(train, loss=1.0)
    assert "loss 7 (7)" in loop.line("epoch 1/1 valid 2/2")
    assert "loss 1 (1)  total loss 2  ETA 0:20  run ETA 0:20" in loop.line("epoch 1/1 train 10/20")


def test_after_a_resume_the_eta_uses_the_steps_done_since_and_the_means_go_on():
    before = Loop(epochs=1)
    before.step(before.begin("train", 100), seconds=9.0, times=80, loss=1.0)
    state = before.console.state_dict()
    before.finish()

    loop = Loop(epochs=1, state=state)
    loop.run.epoch = 1
    train = loop.begin("train", 100, steps=80, skipped=80, seconds=720.0)
    loop.step(train, seconds=30.0, loss=10.0)  # this one also skips the batches that were done
    loop.step(train, seconds=2.0, times=9, loss=10.0)
    assert "resumed" in loop.line("run ")
    line = loop.line("epoch 1/1 train 90/100")
    assert "loss 1 (2)" in line
    assert "  ETA 0:20  " in line


def test_a_run_of_only_log_calls():
    loop = Loop(interval=10)
    for loop.run.step in range(1, 26):
        loop.now += 1
        loop.log(accuracy=0.5)
    assert loop.finish()[1:] == [
        "step 10  accuracy 0.5 (0.5)  elapsed 0:10",
        "step 20  accuracy 0.5 (0.5)  elapsed 0:20",
        "finished at step 25  accuracy 0.5 (0.5)  elapsed 0:25",
    ]


def test_a_score_after_a_pass_is_printed_and_its_means_are_not_repeated():
    loop = Loop()
    loop.end(loop.begin("valid", 0), loss=1.0)
    loop.record(events.Metrics(values={"valid/loss": 1.0, "valid/auc": 0.5, "weights/norm": 2.0}))
    loop.record(events.Metrics(step=9, values={"valid/other": 1.0}))
    assert loop.finish()[2:-1] == ["valid  auc 0.5"]


def rank_line(*times):
    loop = Loop()
    ranks = [events.RankTime(steps=10, seconds=s, data_seconds=d) for s, d in times]
    loop.end(loop.begin("train", 0), ranks=ranks)
    return loop.line("  s/step (data) by rank").partition("rank  ")[2]


def test_rank_times_show_a_straggler():
    assert rank_line((1, 0), (1.1, 0)) == "0: 0.1000 (0.0000)  1: 0.1100 (0.0000)"
    assert rank_line((1, 0), (3, 0)).endswith(")  1: 0.3000 (0.0000) straggler")
    assert rank_line((3, 2), (3, 0)).startswith("0: 0.3000 (0.2000) straggler  1:")
    assert rank_line((2, 0), (1, 0.5)).count("straggler") == 1
    large = rank_line(*[(1, 0)] * 40, (5, 0), *[(1, 0)] * 23)
    assert "40: 0.5000 (0.0000) straggler  median of 64: 0.1000" in large
    assert large.count(":") == 9


def test_other_ranks_print_nothing():
    loop = Loop(rank=1)
    loop.whole_pass("train", 3, 100.0)
    loop.log(loss=1.0)
    loop.record(events.Alert(kind="x", message="x"))
    assert loop.finish() == []


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [io.StringIO, Screen])
def test_users_text_stays_text(stream, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    name = "[red]{x}:smile:\x1b[2J\n"
    loop = Loop(stream=stream())
    progress = loop.begin(name, 2)
    loop.step(progress, **{name: 1.0})
    loop.end(progress, **{name: 1.0})
    loop.record(events.Alert(kind="x", message=name, level="error", step=4))
    text = "\n".join(loop.finish())
    assert "\x1b[2J" not in text
    assert text.count(r"[red]{x}:smile:\x1b[2J\n") == 5
    assert "error at step 4: [red]" in text
    assert ("\x1b" in text) == (stream is Screen)


def test_a_stream_that_lacks_a_character_gets_an_escape():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    stream.getvalue = lambda: stream.buffer.getvalue().decode()
    loop = Loop(stream=stream)
    loop.log(é=1.0)
    assert r"\xe9 1 (1)" in loop.line("step ")


def test_a_reader_that_has_stopped_does_not_hold_the_loop():
    reading = threading.Event()

    class Stopped(io.StringIO):
        def write(self, text):
            reading.wait()
            return super().write(text)

    loop = Loop(stream=Stopped())
    for _ in range(1000):
        loop.whole_pass("train", 2, 1.0)
    reading.set()
    lines = loop.finish()
    assert len(lines) <= 1002
    assert lines[-1].startswith("finished at step 2000")


def test_device_memory_comes_from_the_allocator(monkeypatch):
    counters = {
        "allocated_bytes": {"all": {"peak": 3 * 2**29}},
        "reserved_bytes": {"all": {"current": 2**31}},
    }
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        memory_stats_as_nested_dict=lambda: counters,
        current_device=lambda: 0,
        get_device_properties=lambda _: SimpleNamespace(total_memory=2**33),
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    loop = Loop()
    loop.step(loop.begin("train", 1))
    assert loop.line("train 1/1").endswith("memory peak 1.50 GiB, 2.00/8.00 GiB (25%)")


@pytest.mark.gpu
def test_device_memory_on_a_gpu_needs_no_synchronisation():
    import torch

    torch.cuda.reset_peak_memory_stats()
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    loop = Loop()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loop.step(loop.begin("train", 1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert float(loop.line("train 1/1").partition("memory peak ")[2].split()[0]) >= 1


@pytest.mark.parametrize("template", ["{mean}", "{}", "{value.real}", "{value:d}", "{value"])
def test_a_bad_format_is_refused_at_once(template):
    with pytest.raises(ValidationError, match="format"):
        Console.Options(meters={"loss": {"format": template}})


def test_a_line_every_few_steps_has_the_rate_and_the_patience():
    loop = Loop(every_steps=2)
    loop.run.attached = {"optimizer": SimpleNamespace(param_groups=[{"lr": 0.001}] * 2)}
    progress = loop.begin("train", 5)
    loop.step(progress, times=3, loss=1.0)
    loop.record(events.Patience(step=3, used=2, limit=5))
    loop.step(progress, times=2, loss=1.0)
    loop.finish()
    first, second = [line for line in loop.stream.getvalue().splitlines() if "train" in line]
    assert "train 2/5" in first and "lr 0.001 " in first and "patience" not in first
    assert "train 4/5" in second and "patience 2/5" in second


def test_a_round_shows_each_clients_loss():
    loop, costs = Loop(), events.Costs()
    for client, loss in (("north", 0.25), ("south", math.nan)):
        loop.record(events.ClientResult(step=1, client=client, examples=1, values={"loss": loss}))
    loop.record(events.RoundEnd(step=1, clients=2, failed=0, examples=2, costs=costs, total=costs))
    loop.finish()
    assert "loss by client  north: 0.25  south: nan" in loop.stream.getvalue()
