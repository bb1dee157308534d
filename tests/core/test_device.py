"""The deferred path, on a fake device whose values arrive only when the test says so."""

import pytest
import torch

import tracker
from support.jobs import points
from support.processes import python, wait_for
from tracker._run.open import Options, open_run
from tracker._run.recording.device import RING_SIZE, Cuda
from tracker._run.recording.pending import MOST_ITEMS
from tracker._shared.plugins import resolve


class DeviceTensor(torch.Tensor):
    is_cpu = False


def on_device(*arguments, **options):
    return torch.tensor(*arguments, **options).as_subclass(DeviceTensor)


class SlowCuda(Cuda):
    """Copies wait in a queue, as on a stream, until the test or a wait lets them run."""

    def __init__(self):
        self.queued = []
        self.prompt = self.broken = False
        self.waits = 0

    def holds(self, tensor):
        return True

    def allocate(self, size):
        return torch.empty(size, dtype=torch.float64)

    def start_copy(self, source, target):
        self.queued.append((source, target))
        if self.prompt:
            self.finish()
        return self.wait

    def finish(self):
        while self.queued:
            source, target = self.queued.pop(0)
            target.copy_(source)

    def wait(self):
        self.waits += 1
        if self.broken:
            raise RuntimeError("device-side assert")
        self.finish()


@pytest.fixture
def device():
    return SlowCuda()


def start(run_dir, device, plugins=(), **options):
    return open_run(Options(run_dir, plugins=resolve(plugins), cuda=device, **options))


def test_an_ordinary_step_waits_for_nothing_and_order_is_kept(run_dir, device):
    buffer = on_device(0.0, requires_grad=True)
    with start(run_dir, device) as run:
        for value in run.steps(range(99)):
            buffer.data.fill_(value)  # as a CUDA graph overwrites its output
            run.log(loss=buffer, count=on_device([70_001]), half=buffer.half(), n=on_device(2))
            run.log(host=value)
            assert device.waits == 0
        run.log_text("after", "")
    assert points(run_dir)["loss"] == [(value + 1, value) for value in range(99)]
    assert points(run_dir)["train/count"] == [(99, 70_001)]
    assert points(run_dir)["train/loss"] == [(99, 49)]
    written = [event for event in tracker.load(run_dir).events() if event.type == "metrics"]
    assert [next(iter(event.values)) for event in written[:-1]] == ["loss", "host"] * 99
    assert [event.time for event in written] == sorted(event.time for event in written)
    assert device.waits == 1


def test_tensors_of_any_shape_and_type_keep_their_names(run_dir, device):
    mixed = {
        "a": on_device(1.5),
        "b": on_device([[2.5]]),
        "host": 3.5,
        "c": on_device(True),
        "d": on_device(4.5),
        "e": on_device([5.5], dtype=torch.bfloat16),
    }
    with start(run_dir, device) as run:
        run.log(mixed, n=on_device([7]))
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

    with start(run_dir, device, [Listener()]) as run:
        run.log(loss=on_device(0.5))
        device.finish()
        assert wait_for(lambda: points(run_dir)) == {"loss": [(1, 0.5)]}
        assert heard == []  # callbacks never run on the background thread
        run.log(loss=0.25)
        assert heard == [{"loss": 0.5}, {"loss": 0.25}]


def test_the_queue_is_bounded(run_dir, device):
    with start(run_dir, device) as run:
        for _ in range(MOST_ITEMS + 100):
            run.log(loss=on_device(1.0))
        assert len(points(run_dir)["loss"]) >= 100


@pytest.mark.parametrize("prompt", [True, False])
def test_a_stop_does_not_depend_on_when_the_value_arrived(run_dir, device, prompt):
    class StopAtThree:
        @tracker.hookimpl
        def on_log(self, run, event):
            if event.values["loss"] == 3:
                run.request_stop()

    device.prompt = prompt
    with start(run_dir, device, [StopAtThree()], decide_every=80) as run:
        for value in run.steps(range(200)):
            run.log(loss=on_device(value))
    assert run.step == 80


def test_values_keep_their_places_when_the_ring_buffer_wraps(run_dir, device):
    width, steps = 3001, 3 * RING_SIZE // 3001
    with start(run_dir, device) as run:
        for step in range(steps):
            values = on_device(range(step, step + width)).unbind()
            run.log({str(index): value for index, value in enumerate(values)})
    found = points(run_dir)
    for index in (0, width - 1):
        assert found[str(index)] == [(step + 1, step + index) for step in range(steps)]


def test_a_failed_device_costs_only_the_values_that_it_had_not_sent(run_dir, device, caplog):
    with start(run_dir, device) as run:
        run.log(loss=on_device(1.0))
        run.log(loss=on_device(float("nan")))
        device.finish()
        device.broken = True
        run.log(loss=on_device(3.0))
        run.log(host=1.0)
    assert str(points(run_dir)) == "{'loss': [(1, 1.0), (2, nan)], 'host': [(4, 1.0)]}"
    assert "device-side assert" in caplog.text
    assert list(tracker.load(run_dir).events())[-1].lost == 1


def test_values_on_another_kind_of_accelerator_arrive_too(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(loss=on_device(0.5), count=on_device([3]))
        assert wait_for(lambda: points(run_dir)) == {"loss": [(1, 0.5)], "count": [(1, 3)]}


@pytest.mark.gpu
def test_the_steps_before_a_device_side_assert_are_in_the_log(run_dir):
    code = """
import sys, torch, tracker
table = torch.arange(50.0, device="cuda")
with tracker.start(sys.argv[1], plugins=[]) as run:
    for index in run.steps(torch.arange(60, device="cuda")[:, None]):
        run.log(value=table[index])
"""
    assert "device-side assert" in python(code, run_dir).stderr
    assert points(run_dir)["value"] == [(index + 1, index) for index in range(50)]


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
