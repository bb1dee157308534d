"""The two-rank script of the ``faults`` benchmark. It meets each fault in ``plan.json`` once."""

import ctypes
import json
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import tracker

PLAN = json.loads(Path("plan.json").read_text())
FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGTERM": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "GIL": lambda: ctypes.PyDLL(None).sleep(10**6),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


def trace(*what: object) -> None:
    with open("trace", "a") as file:
        print(json.dumps([time.time(), *what]), file=file)


def meet_fault(step: int, rank: int) -> None:
    kind, victim = PLAN["faults"].get(str(step), (None, None))
    if victim == rank and not Path(f"met-{step}").exists():
        Path(f"met-{step}").touch()
        trace("fault", kind, rank)
        FAULTS[kind]()


def main() -> None:
    # torchrun keeps its store over a restart, where the ranks would find the addresses of the dead.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    if PLAN["collective_timeout"]:
        timeout = timedelta(seconds=PLAN["collective_timeout"])
        dist.distributed_c10d._set_pg_timeout(timeout)
    optimizer, first = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), True
    torch.manual_seed(rank)
    plugins = ["alerts", "tensorboard", {"checkpoint": {"last_every_steps": 20}}]
    with tracker.start("run", plugins=plugins, transient=["first"]) as run:
        run.attach(model=model, optimizer=optimizer)
        for _ in run.steps(range(PLAN["steps"])):
            meet_fault(run.step, rank)
            time.sleep(PLAN["step_seconds"])
            x = torch.randn(8, 16)
            loss = (model(x) - x[:, :1]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
            if first and rank == 0:
                trace("trained", time.clock_gettime(time.CLOCK_BOOTTIME) - _process_start())
            first = False
    trace("finished")
    dist.destroy_process_group()


def _process_start() -> float:
    return psutil.Process().create_time() - psutil.boot_time()


if __name__ == "__main__":
    main()
