"""A character-level language model: a step function of your own, and perplexity on the console.

python examples/language_model.py [RUN_FOLDER] [--text FILE]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import tracker
from tracker.training import Recipe, fit

CONTEXT = 32


class CharacterModel(nn.Module):
    def __init__(self, characters, width=96):
        super().__init__()
        self.embedding = nn.Embedding(characters, width)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, characters)

    def forward(self, tokens):
        return self.head(self.memory(self.embedding(tokens))[0])


def next_character(model, batch):
    (windows,) = batch
    logits, targets = model(windows[:, :-1]), windows[:, 1:]
    loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    return {"loss": loss, "n": targets.numel()}  # the means are per character, not per window


@torch.no_grad()
def continuation(model, tokens, length):
    for _ in range(length):
        odds = model(tokens[None, -CONTEXT:])[0, -1].softmax(0)
        tokens = torch.cat([tokens, torch.multinomial(odds, 1)])
    return tokens.tolist()


parser = argparse.ArgumentParser()
parser.add_argument("dir", nargs="?", default="runs/language-model")
parser.add_argument("--text", type=Path, help="what to learn; by default some of Python's manual")
parser.add_argument("--epochs", type=int, default=4)
args = parser.parse_args()

text = (
    args.text.read_text(encoding="utf-8-sig") if args.text else "".join(topics.values())[:100_000]
)
alphabet = sorted(set(text))
numbers = {character: number for number, character in enumerate(alphabet)}
windows = torch.tensor([numbers[character] for character in text]).unfold(0, CONTEXT + 1, CONTEXT)
cut = len(windows) * 9 // 10

torch.manual_seed(0)
model = CharacterModel(len(alphabet))
recipe = Recipe(
    epochs=args.epochs,
    lr=1e-2,
    optimizer="adamw",
    schedule="cosine",
    clip_norm=1.0,
    step=next_character,
)

plugins = [{"console": {"perplexity": True}}, "tensorboard", "stats", "checkpoint"]
with tracker.start(args.dir, config={"classes": len(alphabet)}, plugins=plugins) as run:
    fit(run, model, TensorDataset(windows[:cut]), TensorDataset(windows[cut:]), recipe)
    run.load_best()
    sample = continuation(model.cpu(), windows[cut], 200)
    run.log_text("sample", "".join(alphabet[number] for number in sample))
