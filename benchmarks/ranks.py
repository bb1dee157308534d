"""What hearing every rank costs rank 0: at a boundary of a large job, and in a step of a small one."""

import multiprocessing
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results

_NAMES = [f"value {number}" for number in range(10)]
#: Twenty one-second steps have nine polls for signals, and one boundary.
_STEPS, _POLLS = 20, 9


class _Part:
    """A gloo group of rank 0 and its children, which passes for that of the whole job."""

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        import torch.distributed as dist

        from tracker._run.distributed.gloo import CHILDREN

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        real = min(size, CHILDREN + 1)
        store = dist.FileStore(str(folder / "store"), real)
        group = dist.ProcessGroupGloo(store, rank, real, timedelta(seconds=120))
        self.send, self.recv, self.rank = group.send, group.recv, group.rank
        self.size = lambda: real if rank else size


def _calls(first_step: int, count: int) -> list[Any]:
    from tracker.events import Metrics

    steps = range(first_step, first_step + count)
    return [Metrics(step=step, values={k: random.random() for k in _NAMES}) for step in steps]


def _children(folder: Path, size: int, rounds: int) -> None:
    """Each of rank 0's children sends what it would have gathered from the ranks below it."""
    from tracker._run.distributed import gloo
    from tracker._run.loop.policy import Requests
    from tracker._run.recording.other_ranks import Batch
    from tracker._run.recording.rank_values import pack
    from tracker_plugins.alerts._stragglers import Times

    def child(rank: int) -> None:
        ranks = gloo.GlooRanks(_Part(folder, rank, size), "", 120)
        below = range(rank, size, gloo.CHILDREN)
        for index in range(rounds * (_POLLS + 1)):
            is_boundary = index % (_POLLS + 1) == _POLLS
            (rows,) = pack(rank, _calls(index // (_POLLS + 1) * _STEPS, _STEPS))
            for n in below if is_boundary else ():
                own = rows._replace(rank=n, numbers=bytes(bytearray(rows.numbers)))
                ranks._attachments.append(Batch(n, 0, [own], []))
            reports = {
                n: Requests(reports=[{"rank": n, "times": Times("a", 20, 20.0, 0.1, 0.1)}])
                if is_boundary
                else False
                for n in below
            }
            ranks._post_up("agree", None, "step", reports)
            ranks._await(0, None, "step")
        ranks.close("finished", "")

    with ThreadPoolExecutor(gloo.CHILDREN) as pool:
        list(pool.map(child, range(1, min(size, gloo.CHILDREN + 1))))


def exchange(folder: Path, size: int, rounds: int) -> dict[str, float]:
    from tracker._log.format import encode
    from tracker._run.distributed.gloo import GlooRanks
    from tracker._run.recording.other_ranks import OtherRanks
    from tracker_plugins.alerts._stragglers import Stragglers

    others = multiprocessing.get_context("spawn").Process(
        None, _children, args=(folder, size, rounds)
    )
    others.start()
    ranks, stragglers, seconds = GlooRanks(_Part(folder, 0, size), "", 120), Stragglers(60), []
    heard = OtherRanks(0, size, ranks.attachments)

    def decide(requests: Any) -> None:
        lines = [encode(event) for event in heard.merged(all_are_here=True)]
        assert len(lines) == 2 * _STEPS
        reports = [(each["rank"], each["times"]) for one in requests[1:] for each in one.reports]
        stragglers.add(reports, ending=False)

    for number in range(rounds):
        heard.calls += _calls(number * _STEPS, _STEPS)
        began = time.process_time()
        for _ in range(_POLLS):
            ranks.agree("step", False, any)
        ranks.agree("step", None, decide)
        seconds.append(time.process_time() - began)
    ranks.close("finished", "")
    others.join()
    return {"ms": 1e3 * median(seconds[1:])}


def _train(rank: int, folder: Path, stretches: int, results: Any) -> None:
    import torch
    import torch.distributed as dist

    import tracker
    from tracker_plugins.alerts import Alerts

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    layers = [torch.nn.Linear(256, 256) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(256, 256)
    alerts, seconds = Alerts(Alerts.Options()), {True: [], False: []}
    with tracker.start(folder / "run", plugins=[alerts]) as run:
        run.attach(model=model, optimizer=optimizer)
        recorder, steps = run._recorder, run.steps(range(10**9))
        others, stopwatch = recorder.others, alerts._stopwatch
        next(steps)
        for number in range(2 * stretches):
            is_heard = bool(number % 2)
            recorder.others, alerts._stopwatch = (others, stopwatch) if is_heard else (None, None)
            stopwatch.close()
            stopwatch._hooks, began = None, time.perf_counter()
            for _ in range(_STEPS):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
                run.log({name: random.random() for name in _NAMES})
                next(steps)
            seconds[is_heard].append(time.perf_counter() - began)
    if rank == 0:
        results.put({str(key): 1e3 * median(each) / _STEPS for key, each in seconds.items()})
    dist.destroy_process_group()


def step(folder: Path, stretches: int) -> dict[str, float]:
    """Stretches of twenty steps take turns, with and without what is kept of the other rank."""
    context = multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    ranks = [context.Process(None, _train, args=(n, folder, stretches, results)) for n in (0, 1)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    assert not results.empty()
    return dict(results.get())


def measure(bench: Bench) -> Results:
    """What the other ranks cost rank 0."""
    for size in bench.size((8, 64, 1024), (3,)):
        jobs = {"ours": Job(exchange, {"size": size, "rounds": bench.size(8, 2)})}
        label = f"{size:,} ranks: processor time for twenty one-second steps"
        yield Figure(label, bench.rounds(2, jobs)["ours"]["ms"], "ms", Target("≤", 200))
    times = bench.rounds(3, {"ours": Job(step, {"stretches": bench.size(30, 2)})})["ours"]
    label, target = "A step on two ranks, with 10 values", Target("≤", 1.01)
    yield Figure(label, times["True"], "ms", target, times["False"], "rank 0's values alone")
