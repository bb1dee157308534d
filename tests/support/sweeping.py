"""An objective whose result tells every step that it has made. It is a script and a function."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

import tracker


def objective(run, trial, pause=0.0):
    import torch

    x = trial.suggest_float("x", -1, 1)
    trial.suggest_categorical("kind", ["a", "b"])
    model = torch.nn.Linear(1, 1)
    model.bias.data.zero_()
    run.attach(model=model)
    for _ in run.epochs(4):
        for _ in run.steps(range(2)):
            time.sleep(pause)
            model.bias.data += 1
        run.log({"valid/loss": x * x + 1 / model.bias.item()})


def work(folder, trials, storage=None):
    from optuna.samplers import RandomSampler

    from tracker_integrations.optuna import sweep

    options = {"sampler": RandomSampler(0), "plugins": ["checkpoint"], "storage": storage}
    return sweep(folder, lambda *given: objective(*given, 0.01), trials=trials, **options)


def on_ranks(folder):
    from tracker_integrations.optuna import sweep

    seen = []

    def drawing(run, trial):
        seen.append({"x": trial.suggest_float("x", 0, 1)})
        return float(trial.should_prune())

    sweep(folder, drawing, trials=2, plugins=[])
    Path(folder, f"rank-{os.environ['RANK']}").write_text(json.dumps(seen))


if __name__ == "__main__" and sys.argv[1] == "--ranks":
    on_ranks(sys.argv[2])
elif __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("--x", "--seed", "--name"):
        parser.add_argument(name)
    args = parser.parse_args()
    with tracker.start(plugins=[]) as run:
        run.tag(gpu=os.environ.get("CUDA_VISIBLE_DEVICES"), name=args.name)
        if args.x == "2" and not run.resumed:
            os.kill(os.getppid() if args.name == "stop" else os.getpid(), signal.SIGTERM)
            time.sleep(60)
        for step in range(3):
            run.log({"valid/loss": 1 / float(args.x) + int(args.seed or 0) - step})
