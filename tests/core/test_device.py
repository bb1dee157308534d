"""The deferred path, on a fake device whose values arrive only when the test says so."""

import pytest
import torch

import tracker
from support.jobs import points
from support.processes import wait_for
from tracker._run import fifo, values
from tracker._run.device import TorchTransport


class SlowDevice(TorchTransport):
    def __init__(self):
        super().__init__()
        self.finished = False
        self.broken = False
        self.waits = self.copies = 0

    def send(self, snapshots):
        self.copies += 1
        device, transfer = self, super().send(snapshots)

        class Slow:
            def ready(self):
                return device.finished

            def result(self):
                if device.broken:
                    raise RuntimeError("device-side assert")
                device.waits += not device.finished
                return transfer.result()

        return Slow()


@pytest.fixture
def device(monkeypatch):
    slow = SlowDevice()
    monkeypatch.setattr(values, "on_device", lambda tensor: True)
    monkeypatch.setattr(fifo, "TorchTransport", lambda: slow)
    return slow


def test_an_ordinary_step_waits_for_nothing_and_order_is_kept(run_dir, device):
    buffer = torch.zeros((), requires_grad=True)
    with tracker.start(run_dir, plugins=[]) as run:
        for value in run.steps(range(99)):
            buffer.data.fill_(value)  # as a CUDA graph overwrites its output
            run.log(
                loss=buffer, count=torch.tensor([70_001]), half=buffer.half(), n=torch.tensor(2)
            )
            run.log(host=value)
            assert device.waits == 0
        run.log_text("after", "")
    assert points(run_dir)["loss"] == [(value + 1, value) for value in range(99)]
    assert points(run_dir)["train/count"] == [(99, 70_001)]
    assert points(run_dir)["train/loss"] == [(99, 49)]
    written = [event for event in tracker.load(run_dir).events() if event.type == "metrics"]
    assert [next(iter(event.values)) for event in written[:-1]] == ["loss", "host"] * 99
    assert [event.time for event in written] == sorted(event.time for event in written)
    assert 0 < device.copies < 50


def test_tensors_of_any_shape_and_type_keep_their_names(run_dir, device):
    mixed = {
        "a": torch.tensor(1.5),
        "b": torch.tensor([[2.5]]),
        "host": 3.5,
        "c": torch.tensor(True),
        "d": torch.tensor(4.5),
        "e": torch.tensor([5.5], dtype=torch.bfloat16),
    }
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(mixed, n=torch.tensor([7]))
        run.log(a=mixed["d"], d=mixed["a"])
    written = [event for event in tracker.load(run_dir).events() if event.type == "metrics"]
    assert [(list(event.values.items()), event.n) for event in written] == [
        ([("a", 1.5), ("b", 2.5), ("host", 3.5), ("c", 1), ("d", 4.5), ("e", 5.5)], 7),
        ([("a", 4.5), ("d", 1.5)], 1),
    ]


def test_values_reach_the_log_while_the_loop_is_stuck(run_dir, device):
    heard = []

    class Listener:
        @tracker.hookimpl
        def on_log(self, event):
            heard.append(event.values)

    with tracker.start(run_dir, plugins=[Listener()]) as run:
        run.log(loss=torch.tensor(0.5))
        device.finished = True
        assert wait_for(lambda: points(run_dir)) == {"loss": [(1, 0.5)]}
        assert heard == []  # callbacks never run on the background thread
        run.log(loss=0.25)
        assert heard == [{"loss": 0.5}, {"loss": 0.25}]


def test_the_queue_is_bounded(run_dir, device):
    with tracker.start(run_dir, plugins=[]) as run:
        for _ in range(fifo.LIMIT + 100):
            run.log(loss=torch.ones(()))
        assert len(points(run_dir)["loss"]) >= 100


@pytest.mark.parametrize("prompt", [True, False])
def test_a_stop_does_not_depend_on_when_the_value_arrived(run_dir, device, prompt):
    class StopAtThree:
        @tracker.hookimpl
        def on_log(self, run, event):
            if event.values["loss"] == 3:
                run.request_stop()

    device.finished = prompt
    with tracker.start(run_dir, plugins=[StopAtThree()], decide_every=80) as run:
        for value in run.steps(range(200)):
            run.log(loss=torch.tensor(value))
    assert run.step == 80


def test_a_failed_device_costs_its_values_and_nothing_else(run_dir, device, caplog):
    device.broken = True
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(loss=torch.ones(()))
        run.log(host=1.0)
    assert points(run_dir) == {"host": [(2, 1)]}
    assert "device-side assert" in caplog.text
    assert list(tracker.load(run_dir).events())[-1].lost == 1


@pytest.mark.gpu
def test_logging_ten_device_scalars_never_synchronises(run_dir):
    base = torch.arange(10.0, device="cuda")
    with tracker.start(run_dir) as run:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for step in run.steps(range(350)):
                run.log({f"m{index}": value for index, value in enumerate(base + step)})
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert points(run_dir)["m3"] == [(step + 1, step + 3) for step in range(350)]


@pytest.mark.gpu
def test_a_cuda_graph_may_be_captured_and_replayed_while_values_are_pending(run_dir):
    count, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(count=count)
        with torch.cuda.graph(graph):
            count += 1
            wait_for(lambda: points(run_dir))
        for _ in range(50):
            graph.replay()
            run.log(count=count)
    assert points(run_dir)["count"] == [(value + 1, value) for value in range(51)]


@pytest.mark.gpu
def test_a_checkpoint_holds_the_weights_of_its_own_step(run_dir):
    model = torch.nn.Linear(2048, 2048, device="cuda").requires_grad_(False)
    with tracker.start(run_dir, plugins=[{"checkpoint": {"every_steps": 2}}]) as run:
        run.attach(model=model)
        for _ in run.steps(range(7)):
            model.weight.fill_(run.step)
    for step in (2, 4, 6):
        assert tracker.checkpoints.read(run_dir, step)["model"]["weight"].unique().tolist() == [
            step
        ]
