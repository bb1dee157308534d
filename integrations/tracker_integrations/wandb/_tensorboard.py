"""``wandb.tensorboard``. Under ``tracker run``, every ``SummaryWriter`` is recorded already."""

from typing import Any

from tracker_integrations._adapters import runs
from tracker_integrations._adapters.unsupported import skip


def patch(*args: Any, **kwargs: Any) -> None:
    if not runs.script():
        skip("wandb.tensorboard.patch", "only 'tracker run' can redirect a SummaryWriter")


def unpatch() -> None:
    """There is no patch to undo."""
