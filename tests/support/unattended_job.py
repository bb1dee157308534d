"""A small training script that meets the faults which its arguments name, each of them once.

A fault is ``KIND:RANK:STEP``. With a ``+`` before it, it comes in every start.
"""

import argparse
import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tracker


def hold_the_gil():
    ctypes.PyDLL(None).sleep(1000)


def get_killed():
    """A save in the background ends first, so that it is certain where the next start resumes."""
    for thread in threading.enumerate():
        if thread.name == "tracker-save":
            thread.join()
    print("the last words")
    os.kill(os.getpid(), signal.SIGKILL)


def get_stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def evaluate_slowly():
    for _ in range(50):
        time.sleep(0.1)


def fail(message):
    print("about to fail")
    raise RuntimeError(message)


FAULTS = {
    "kill": get_killed,
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "raise": lambda: fail(f"a bug at {time.time()}"),
    "cuda": lambda: fail("CUDA error: uncorrectable ECC error encountered"),
    "exit": lambda: sys.exit(3),
    "gil": hold_the_gil,
    "stop": get_stopped,
    "hang": lambda: time.sleep(1000),
    "sleep": lambda: time.sleep(5),
    "evaluate": evaluate_slowly,
    "evaluate at the top": lambda: exec("for k in range(50): time.sleep(0.1)", {"time": time}),
    "debug": breakpoint,
}


def is_due(kind, step):
    fault = f"{kind}:{os.environ.get('RANK', 0)}:{step}"
    if is_first := fault in arguments.faults and not Path(fault).exists():
        Path(fault).touch()
    return is_first or f"+{fault}" in arguments.faults


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return arguments.steps

    def __getitem__(self, index):
        if is_due("worker", index + 1):
            time.sleep(1000)
        seed = index * 10 + int(os.environ.get("RANK", 0))
        return torch.randn(8, 4, generator=torch.Generator().manual_seed(seed))


class SlowToSave:
    def state_dict(self):
        if is_due("save", "any"):
            time.sleep(5)
        return {}

    def load_state_dict(self, state):
        pass


def main():
    with open("starts", "a") as file:
        print(os.environ.get("RANK", "alone"), file=file)
    if is_due("import", "any") or (Path("kill:0:7").exists() and is_due("reimport", "any")):
        fail("no such module")
    torch.manual_seed(0)
    model = plain = nn.Linear(4, 1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(plain)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    workers = int(any(fault.startswith("worker") for fault in arguments.faults))
    loader = torch.utils.data.DataLoader(Numbers(), batch_size=None, num_workers=workers)
    plugins = [{"checkpoint": {"last_every_steps": 5}, "alerts": {"stall": arguments.stall}}]
    plugins += [{"system": {"interval": 0.1}}, "output"]
    with tracker.start(arguments.dir, plugins=plugins, resume=arguments.resume) as run:
        run.attach(model=model, optimizer=optimizer)
        for x in run.steps(loader):
            if run.step == 2:
                run.attach(slow=SlowToSave()) if "save:0:any" in arguments.faults else None
            time.sleep(arguments.pause + arguments.lag * run.rank)
            for kind, fault in FAULTS.items():
                if is_due(kind, run.step):
                    fault()
            loss = (model(x) - x[:, :1]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss, lr=0.05, n=1 + run.rank)
    if dist.is_initialized():
        dist.destroy_process_group()


parser = argparse.ArgumentParser()
parser.add_argument("faults", nargs="*")
parser.add_argument("--dir")
parser.add_argument("--resume", default="auto")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--pause", type=float, default=0.0)
parser.add_argument("--lag", type=float, default=0.0)
parser.add_argument("--stall", type=float, default=30.0)

if __name__ == "__main__":
    arguments = parser.parse_args()
    sys.exit(main())
