"""W&B's callback for Stable-Baselines3."""

from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback

from tracker.errors import UsageError
from tracker_integrations.wandb._run import active

__all__ = ["WandbCallback"]


class WandbCallback(BaseCallback):  # type: ignore[misc]
    """Records the algorithm's settings, and on request its gradients and the model.

    As in W&B, the curves come from the algorithm's ``tensorboard_log``.
    """

    def __init__(
        self,
        verbose: int = 0,
        model_save_path: str | None = None,
        model_save_freq: int = 0,
        gradient_save_freq: int = 0,
        log: str | None = "all",
    ) -> None:
        super().__init__(verbose)
        if not active:
            raise UsageError("no run is open; call wandb.init before WandbCallback")
        if model_save_freq and model_save_path is None:
            raise UsageError("model_save_freq needs a folder; give it as model_save_path")
        self.model_save_path, self.model_save_freq = model_save_path, model_save_freq
        self.gradient_save_freq, self.log = gradient_save_freq, log
        if model_save_path is not None:
            Path(model_save_path).mkdir(parents=True, exist_ok=True)
            self.path = str(Path(model_save_path, "model.zip"))

    def _init_callback(self) -> None:
        settings = {"algo": type(self.model).__name__} | vars(self.model)
        plain = {k: v if type(v) in (int, float) else str(v) for k, v in settings.items()}
        for run in active[-1:]:
            run.config.setdefaults(plain)
            if self.gradient_save_freq > 0:
                run.watch(self.model.policy, log=self.log, log_freq=self.gradient_save_freq)

    def _on_step(self) -> bool:
        if self.model_save_freq > 0 and self.n_calls % self.model_save_freq == 0:
            self.save_model()
        return True

    def _on_training_end(self) -> None:
        if self.model_save_path is not None:
            self.save_model()

    def save_model(self) -> None:
        self.model.save(self.path)
        for run in active[-1:]:
            run.save(self.path, self.model_save_path)
