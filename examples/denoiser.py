"""A denoiser for scikit-learn's digits: fresh noise in each epoch, averaged weights, and PSNR.

python examples/denoiser.py [RUN_FOLDER]
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset

import tracker
from tracker.training import Recipe, fit

NOISE = 0.3


def noisy(images):
    return images + NOISE * torch.randn_like(images)


class FreshNoise(Dataset):
    """Random augmentation needs nothing special to resume exactly."""

    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return noisy(self.images[index]), self.images[index]


def denoise(model, batch):
    spoiled, clean = batch
    return functional.mse_loss(model(spoiled), clean)


parser = argparse.ArgumentParser()
parser.add_argument("dir", nargs="?", default="runs/denoiser")
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()

torch.manual_seed(0)
images = torch.tensor(load_digits().images / 16).float()[:, None]
train, valid = FreshNoise(images[:1500]), TensorDataset(noisy(images[1500:]), images[1500:])

model = nn.Sequential(
    nn.Conv2d(1, 24, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(24, 24, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(24, 1, 3, padding=1),
)
recipe = Recipe(epochs=args.epochs, batch_size=32, lr=5e-3, ema=0.9, step=denoise)

plugins = [{"console": {"psnr": True}}, "tensorboard", "stats", "checkpoint"]
with tracker.start(args.dir, config={"noise": NOISE}, plugins=plugins) as run:
    fit(run, model, train, valid, recipe)
    run.load_best()
    spoiled, clean = valid[:8]
    restored = run.attached["ema"].model.cpu()(spoiled)
    rows = [torch.cat(list(row), dim=2) for row in (spoiled, restored, clean)]
    run.log_image("noisy, restored, clean", torch.cat(rows, dim=1).clamp(0, 1))
