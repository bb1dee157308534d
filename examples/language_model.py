"""A small transformer that learns the bytes of a text: sharded, streamed, and kept at any URL.

torchrun --nproc-per-node 2 examples/language_model.py [FOLDER_OR_URL] [--text FILE]

It runs with plain `python` too. After any interruption, run it again, on any machine and any number
of ranks. On a SLURM cluster, `tracker submit` does that for you.
"""

import argparse
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import IterableDataset

import tracker
from tracker.training import Recipe, fit

CONTEXT = 32


class Windows(IterableDataset):
    """Streams a text in windows that are far apart. Its state is all that a resume needs."""

    STRIDE = 2**31 - 1  # a prime, so that a pass visits each window once

    def __init__(self, text):
        self.text, self.done = text, 0

    def __iter__(self):
        count = (len(self.text) - 1) // CONTEXT
        while self.done < count:
            start = self.done * self.STRIDE % count * CONTEXT
            self.done += 1  # before the yield, since a checkpoint may follow it
            yield torch.from_numpy(self.text[start : start + CONTEXT + 1].astype(np.int64))

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Transformer(nn.Module):
    def __init__(self, width=64, depth=2):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(  # `fit` shards each of these on its own
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.bytes(tokens) + self.places(torch.arange(length, device=tokens.device))
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden).flatten(0, 1))  # a row of logits for each token


def next_byte(model, windows):
    logits, targets = model(windows[:, :-1]), windows[:, 1:]
    loss = functional.cross_entropy(logits, targets.flatten())
    return {"loss": loss, "n": targets.numel()}  # the means are per byte, not per window


@torch.no_grad()
def continuation(model, prompt, length):
    """Every rank must call this, because each holds only a part of the model."""
    tokens = torch.tensor(list(prompt), device=next(model.parameters()).device)
    for _ in range(length):
        odds = model(tokens[None, -CONTEXT:])[-1].softmax(0)
        tokens = torch.cat([tokens, torch.multinomial(odds, 1)])
    return bytes(tokens.tolist()).decode(errors="replace")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("run", nargs="?", default="runs/language-model", help="a folder or a URL")
    parser.add_argument("--text", help="a file of any size; by default some of Python's manual")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    if args.text:
        text = np.memmap(args.text, np.uint8, "r")
    else:
        text = np.frombuffer("".join(topics.values()).encode(), np.uint8)
    cut = len(text) - min(len(text) // 10, 8192)

    torch.manual_seed(0)
    model = Transformer()
    recipe = Recipe(
        steps=args.steps,
        batch_size=24,  # over all ranks, so their number can change
        step=next_byte,
        shard=True,
        optimizer="adamw",
        lr=1e-2,
        schedule="cosine",
        warmup_steps=args.steps // 20,
        clip_norm=1.0,
        valid_every_steps=max(1, args.steps // 5),
    )

    plugins = [{"console": {"perplexity": True}}, "tensorboard", "stats", "checkpoint"]
    with tracker.start(args.run, plugins=plugins, deadline=120) as run:
        fit(run, model, Windows(text[:cut]), Windows(text[cut:]), recipe)
        run.load_best()
        run.log_text("sample", continuation(model, b"The ", 60))


if __name__ == "__main__":
    main()
