"""The training time that a save costs: a run with saves against the same run without."""

import ctypes
import gc
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results

_LAYERS = 24
#: Starts a save. The function that it returns says whether that is on disk.
Save = Callable[[int], Callable[[], bool]]


def _sharded_model(megabytes: float) -> Any:
    """One rank with one thread trains, which leaves the machine's other core free."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=0, world_size=1)
    width = int((megabytes * 1e6 / 4 / _LAYERS) ** 0.5)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(_LAYERS)))
    return fully_shard(model)


def change(parameters: Iterable[Any]) -> None:
    """Changes each tensor, as training would, so that none can be left out of a save."""
    for each in parameters:
        getattr(each.data, "to_local", each.data.detach)().view(-1)[0] += 1


def training_step() -> Callable[[], None]:
    """It has many small operators, so it suffers if a saving thread holds the GIL."""
    import torch

    layers = [each for _ in range(8) for each in (torch.nn.Linear(128, 128), torch.nn.ReLU())]
    model, batch = torch.nn.Sequential(*layers), torch.randn(64, 128)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


@contextmanager
def _saver(name: str, folder: Path, model: Any) -> Iterator[tuple[Save, Callable[[], object]]]:
    """Yields the way to save, and what the loop must call at every step."""
    import torch
    import torch.distributed.checkpoint as dcp

    import tracker

    def blocking(index: int) -> Callable[[], bool]:
        with (folder / "model.pt").open("wb") as file:
            torch.save({key: value.to_local() for key, value in model.state_dict().items()}, file)
            os.fsync(file.fileno())
        return lambda: True

    def asynchronous(index: int) -> Callable[[], bool]:
        return dcp.async_save(model.state_dict(), checkpoint_id=folder / str(index)).done

    def copying(index: int) -> Callable[[], bool]:
        for buffer, each in zip(buffers, model.parameters(), strict=True):
            buffer.copy_(each.data.to_local())
        return lambda: True

    buffers = [each.data.to_local().clone() for each in model.parameters() if name == "copy"]
    if name != "tracker":
        yield {"torch.save": blocking, "copy": copying}.get(name, asynchronous), lambda: None
        return
    with tracker.start(
        folder / "run", plugins=[{"checkpoint": {"final": False, "last_every_minutes": None}}]
    ) as run:
        run.attach(model=model)

        def request(index: int) -> Callable[[], bool]:
            run.request_checkpoint()
            next(steps)
            return lambda: all(each.name != "tracker-save" for each in threading.enumerate())

        steps = run.steps(range(10**9))
        yield request, steps.__next__


def lose_time(folder: Path, name: str, megabytes: float, saves: int) -> dict[str, float]:
    """Stretches of steps with a save and without one alternate, so that drift hits both."""
    model, step, process = _sharded_model(megabytes), training_step(), psutil.Process()
    import torch.distributed.checkpoint  # noqa: F401 (its memory is not a save's)

    step()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before, peak, lost = process.memory_info().rss, 0, []
    with _saver(name, folder, model) as (save, each_step):

        def stretch(count: int) -> float:
            began = time.perf_counter()
            for _ in range(count):
                step()
                each_step()
            return time.perf_counter() - began

        stretch(int(megabytes))
        for index in range(saves):
            change(model.parameters())
            began = time.perf_counter()
            done = save(index)
            with_save, count = time.perf_counter() - began, 0
            while not count or not done():
                with_save, count = with_save + stretch(10), count + 10
                peak = max(peak, process.memory_info().rss)
            lost.append(with_save - stretch(count))
    return {"lost": 1e3 * sum(lost) / saves, "memory": (peak - before) / 1e6 / megabytes}


def measure(bench: Bench) -> Results:
    """Training time lost for each save of a sharded model."""
    arguments = {"megabytes": (size := bench.size(500, 4)), "saves": bench.size(8, 1)}
    names = ("torch.save", "dcp.async_save", "copy", "tracker")
    jobs = {name: Job(lose_time, arguments | {"name": name}) for name in names}
    blocking, theirs, floor, ours = bench.rounds(3, jobs).values()
    yield Figure(f"{size} MB: torch.save with fsync", blocking["lost"], "ms")
    yield Figure(f"{size} MB: dcp.async_save", theirs["lost"], "ms")
    label = f"{size} MB: the floor, which only copies it"
    yield Figure(label, floor["lost"], "ms", None, theirs["lost"], "dcp.async_save")
    label = f"{size} MB: tracker"
    yield Figure(label, ours["lost"], "ms", Target("≤", 0.1), theirs["lost"], "dcp.async_save")
    yield Figure(label, ours["lost"], "ms", Target("≤", 0.1), blocking["lost"], "torch.save")
    yield Figure("Extra memory: dcp.async_save", theirs["memory"], "copies")
    yield Figure("Extra memory: tracker", ours["memory"], "copies", Target("≤", 1.05))
