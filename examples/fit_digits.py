"""A small CNN on scikit-learn's digits, with the built-in loop.

python examples/fit_digits.py [RUN_FOLDER]
torchrun --nproc-per-node 2 examples/fit_digits.py [RUN_FOLDER]
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import tracker
from tracker.training import Recipe, fit

parser = argparse.ArgumentParser()
parser.add_argument("dir", nargs="?", default="runs/fit-digits")
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()

torch.manual_seed(0)  # for the split and the first weights; the recipe seeds the training
raw = load_digits()
digits = TensorDataset(torch.tensor(raw.images / 16).float()[:, None], torch.tensor(raw.target))
train, valid, test = random_split(digits, [0.7, 0.15, 0.15])

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, stride=2, padding=1),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.2),
    nn.Linear(32 * 4 * 4, 10),
)
recipe = Recipe(epochs=args.epochs, lr=1e-2, warmup_epochs=1, schedule="cosine")

plugins = ["console", "tensorboard", "stats", "checkpoint", "early_stop"]
with tracker.start(args.dir, plugins=plugins) as run:
    fit(run, model, train, valid, recipe, test=test)
