"""The language model with poisoned batches: ruined without the guard, and saved by it.

python examples/guarded.py [FOLDER] [--steps N]
"""

import argparse
from pydoc_data.topics import topics

import numpy as np
import torch
from language_model import Transformer, Windows, next_byte

import tracker

TEXT = np.frombuffer("".join(topics.values()).encode(), np.uint8)


def weighted_batches(poisoned, size=24):
    """A poisoned batch is noise with a huge weight, as a corrupt shard of weighted data would be."""
    windows = torch.stack(list(Windows(TEXT[8192:])))
    weights = torch.ones(len(windows))
    for step in poisoned:
        samples = slice((step - 1) * size, step * size)
        windows[samples], weights[samples] = torch.randint_like(windows[samples], 256), 1000
    return tracker.data.DataLoader(torch.utils.data.TensorDataset(windows, weights), size)


def train(folder, steps, *, poisoned=(), plugins=("checkpoint",), seed=0):
    torch.manual_seed(seed)
    model = Transformer()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    batches = weighted_batches(poisoned)
    with tracker.start(folder, plugins=plugins) as run:
        run.attach(model=model, optimizer=optimizer)
        for windows, weights in run.steps(batches, until=steps):
            optimizer.zero_grad()
            (loss := weights.mean() * next_byte(model, windows)["loss"]).backward()
            optimizer.step()
            run.log(loss=loss)
        with torch.no_grad():
            for windows in run.steps(tracker.data.DataLoader(Windows(TEXT[:8192]), 64), "valid"):
                run.log(**next_byte(model, windows))
    return run.last_pass.means["loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", nargs="?", default="runs")
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    bad = {args.steps // 3, 2 * args.steps // 3}
    for name, options in {
        "clean": {},
        "unguarded": {"poisoned": bad},
        "guarded": {"poisoned": bad, "plugins": ["guard"]},
    }.items():
        loss = train(f"{args.folder}/{name}", args.steps, **options)
        print(f"{name}: validation loss {loss:.3f}")
