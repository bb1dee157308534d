"""A tiny Lightning model. As a script: ``RUN`` crashes under ddp, and ``RUN resume`` goes on."""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tracker_integrations.lightning import TrackerLogger

#: An epoch is four steps on one rank.
DATA = [torch.tensor([[float(number)]]) for number in range(4)]


class Model(lightning.LightningModule):
    """Logs ``mark``, which says which attempt a point is from, and calls ``hook`` in each step."""

    def __init__(self, lr=0.01, mark=1.0, crash_at=None, hook=None, **more):
        super().__init__()
        self.save_hyperparameters(ignore=["mark", "crash_at", "hook"])
        self.mark, self.crash_at, self.hook = mark, crash_at, hook
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, batch):
        return (self.weight * batch).square().mean()

    def training_step(self, batch):
        if self.global_step == self.crash_at:
            raise RuntimeError("out of memory")
        if self.hook:
            self.hook(self)
        self.log_dict({"loss": (loss := self(batch)), "mark": self.mark + self.global_rank})
        self.log("epoch_mark", self.mark, on_step=False, on_epoch=True, batch_size=1)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self(batch), batch_size=1)
        self.log("val_input", batch.sum(), on_step=True, on_epoch=False, batch_size=1)

    def test_step(self, batch):
        self.log("test_loss", self(batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def loader():
    return torch.utils.data.DataLoader(DATA, batch_size=None)


def trainer(logger, package=lightning, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    usual = {"max_epochs": 3, "log_every_n_steps": 1, "accelerator": "cpu"}
    return package.Trainer(logger=logger, **(quiet | usual | options))


def on_two_ranks(strategy, run_dir, resuming):
    keeper = ModelCheckpoint(filename="{step}", save_top_k=-1)
    job = trainer(TrackerLogger(run_dir), strategy=strategy, devices=2, callbacks=[keeper])
    if resuming:
        checkpoint = run_dir / "lightning" / "checkpoints" / "step=2.ckpt"
        job.fit(Model(mark=10.0), loader(), loader(), ckpt_path=checkpoint)
    else:
        job.fit(Model(crash_at=5), loader(), loader())


if __name__ == "__main__":
    on_two_ranks("ddp", Path(sys.argv[1]), resuming=sys.argv[2:] == ["resume"])
