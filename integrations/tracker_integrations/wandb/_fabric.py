"""W&B's logger for Lightning Fabric. It is Lightning's own, which logs through ``import wandb``."""

from typing import Any

from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch import loggers

from tracker_integrations.wandb._media import Html


class WandbLogger(loggers.WandbLogger):
    @property
    def log_dir(self) -> str | None:
        return self.save_dir

    @rank_zero_only
    def log_html(self, key: str, htmls: list[Any], step: int | None = None, **kwargs: Any) -> None:
        pages: dict[str, Any] = {key: [Html(html) for html in htmls]}
        self.log_metrics(pages, step)
