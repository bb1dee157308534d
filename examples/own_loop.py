"""Tracking a loop of your own. Interrupt it at any moment and run it again: it goes on exactly.

python examples/own_loop.py [RUN_FOLDER]
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, random_split

import tracker

parser = argparse.ArgumentParser()
parser.add_argument("dir", nargs="?", default="runs/own-loop")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=5e-3)
args = parser.parse_args()

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))
train, valid = random_split(digits, [0.8, 0.2])
train_loader = DataLoader(train, batch_size=64, shuffle=True)
valid_loader = DataLoader(valid, batch_size=256)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

with tracker.start(args.dir, config={"epochs": args.epochs, "lr": args.lr}) as run:
    run.attach(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in run.epochs(args.epochs):
        model.train()
        for x, y in run.steps(train_loader):
            loss = functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss, n=len(y))  # no .item(): a GPU would not be made to wait
        scheduler.step()

        model.eval()
        with torch.no_grad():
            for x, y in run.steps(valid_loader, phase="valid"):
                logits = model(x)
                accuracy = (logits.argmax(1) == y).float().mean()
                run.log(loss=functional.cross_entropy(logits, y), accuracy=accuracy, n=len(y))

print(tracker.load(args.dir).best)
