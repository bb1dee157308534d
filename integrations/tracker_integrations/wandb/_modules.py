"""Under ``tracker run``, what ``import wandb`` and the imports of its many submodules give."""

from importlib import import_module
from importlib.metadata import Distribution
from pathlib import Path
from types import ModuleType
from typing import Any

from tracker_integrations._adapters.unsupported import absent_attribute

_wandb = import_module(__name__.rpartition(".")[0])
#: The names of ``wandb.integration`` that are implemented, by the last module that W&B has them in.
_INTEGRATIONS = {
    "wandb.integration.sb3.sb3.": ("sb3", ["WandbCallback"]),
    "wandb.integration.lightning.fabric.logger.": ("_fabric", ["WandbLogger"]),
    "wandb.integration.tensorboard.": ("_tensorboard", ["patch", "unpatch"]),
    "wandb.tensorboard.": ("_tensorboard", ["patch", "unpatch"]),
}


def standing_in_for(module: ModuleType) -> ModuleType:
    if module.__name__ == "wandb":
        return _wandb
    if module.__name__ in ("wandb.plot", "wandb.util"):
        return import_module(_wandb.__name__ + module.__name__.removeprefix("wandb"))

    def find(name: str) -> Any:
        if name in _wandb.__all__ or name in ("Config", "wandb_run") or name.endswith("Error"):
            return getattr(_wandb, name)
        for path, (ours, names) in _INTEGRATIONS.items():
            if name in names and path.startswith(f"{module.__name__}."):
                return getattr(import_module(f"{_wandb.__name__}.{ours}"), name)
            if path.startswith(f"{module.__name__}.{name}."):
                return import_module(f"{module.__name__}.{name}")
        if name == "generate_id":
            return _wandb.util.generate_id
        return absent_attribute(module.__name__, name)

    vars(module)["__getattr__"] = find
    return module


class Installed(Distribution):
    """Answers ``importlib.metadata.version("wandb")``."""

    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: wandb\nVersion: {_wandb.__version__}\n"
        return metadata if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path
