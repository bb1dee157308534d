"""The parts of a training job that the contenders share: steps, an Adam update, and Lightning."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks._models import Workload

#: Gives the values to log, ``loss`` among them.
Step = Callable[[nn.Module, Any], dict[str, Tensor]]
Batch = tuple[Tensor, Tensor]


def loss_alone(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    return {"loss": functional.cross_entropy(model(batch[0]), batch[1])}


def loss_and_accuracy(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    logits, targets = model(batch[0]), batch[1]
    accuracy = (logits.argmax(1) == targets).float().mean()
    return {"loss": functional.cross_entropy(logits, targets), "accuracy": accuracy}


def ten_scalars(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """Ten tensors that share no storage, as ten metrics would be."""
    loss = loss_alone(model, batch)["loss"]
    return {"loss": loss} | {f"metric_{index}": loss.detach() * index for index in range(1, 10)}


def updater(
    model: nn.Module, step: Step, foreach: bool | None = None
) -> Callable[[Batch], dict[str, Tensor]]:
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)

    def update(batch: Batch) -> dict[str, Tensor]:
        optimizer.zero_grad()
        values = step(model, batch)
        values["loss"].backward()
        optimizer.step()
        return values

    return update


def warm_up(workload: Workload) -> None:
    """torch spends seconds on imports in the first optimizer, whoever builds it."""
    model, inputs, targets, size = workload
    update = updater(model, loss_alone)
    for _ in range(3):
        update((inputs[:size], targets[:size]))


def lightning_fit(
    folder: Path,
    model: nn.Module,
    step: Step,
    batches: Iterable[Batch],
    *,
    epochs: int,
    every: int = 1,
    device: str = "cpu",
    after_step: Callable[[], None] = lambda: None,
) -> None:
    """With its quickest logger, and no progress bar or checkpoints: less than tracker does."""
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.loggers import CSVLogger

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Batch) -> Tensor:
            values = step(self.model, batch)
            self.log_dict(values)
            return values["loss"]

        def on_train_batch_end(self, *_: Any) -> None:
            after_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

    trainer = Trainer(
        accelerator=device,
        devices=1,
        max_epochs=epochs,
        logger=CSVLogger(folder),
        log_every_n_steps=every,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), batches)
