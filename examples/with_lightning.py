"""Digits with Lightning. Stop it and run it again, and it goes on from its last checkpoint."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from tracker_integrations.lightning import TrackerLogger


class Classifier(lightning.LightningModule):
    def __init__(self, width: int = 64, lr: float = 1e-2) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch):
        x, y = batch
        loss = nn.functional.cross_entropy(self.layers(x), y)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        x, y = batch
        scores = self.layers(x)
        self.log("valid/loss", nn.functional.cross_entropy(scores, y))
        self.log("valid/accuracy", (scores.argmax(1) == y).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


if __name__ == "__main__":
    torch.manual_seed(0)
    x, y = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))
    train, valid = random_split(digits, [0.8, 0.2])

    trainer = lightning.Trainer(
        logger=TrackerLogger("runs/lightning"),
        callbacks=[ModelCheckpoint(save_last=True)],
        max_epochs=4,
        log_every_n_steps=1,
    )
    loaders = DataLoader(train, 64, shuffle=True), DataLoader(valid, 256)
    trainer.fit(Classifier(), *loaders, ckpt_path="last")
