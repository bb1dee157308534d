"""``load_model``: the trained model of a ``tracker train`` run."""

import os
from typing import Any

from torch import nn

import tracker
from tracker._shared.weights import model_weights
from tracker._shared.yaml import dump_yaml
from tracker.errors import UsageError
from tracker.training._config import _yaml
from tracker.training._config._loading import experiment_of, prepared

_SECTIONS = ("root", "data", "model", "federated")


def load_model(dir: str | os.PathLike[str], which: str | int | None = None) -> nn.Module:
    """Rebuilds a ``tracker train`` run's model on the CPU, in eval mode, with the weights it scored.

    ``which`` chooses a checkpoint, and by default the best. If training standardised the inputs, the
    model now does that itself. This imports the code that the run's config names.
    """
    record = tracker.load(dir)
    config = record.config
    if not (isinstance(config.get("model"), dict) and "recipe" in config):
        raise UsageError(
            f"{dir} was not made by `tracker train`; build the model yourself, and use "
            "tracker.checkpoints.restore"
        )
    file = record.dir / "config.yaml"
    text = dump_yaml({key: config[key] for key in _SECTIONS if key in config} | {"plugins": []})
    if config["recipe"].get("step"):  # it tells how the data's targets are read
        text += dump_yaml({"recipe": {"step": config["recipe"]["step"]}})
    experiment = experiment_of(prepared(_yaml.parse(text, str(file), numbered=False)), file)
    if (inputs := config.get("model_inputs")) is None:  # then only the data can tell
        inputs = experiment.model_inputs(experiment.data(quiet=True))
    model = experiment.bare_model(
        {k: tuple(v) if type(v) is list else v for k, v in inputs.items()}
    )

    objects = tracker.checkpoints.read(
        dir, ("best" if record.best else "last") if which is None else which
    )
    averaged = "ema" in objects and config["recipe"].get("evaluate_ema", True)
    model.load_state_dict(model_weights(objects, averaged=averaged))
    if scaling := objects.get("standardize"):

        def standardize(_: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
            x, *rest = given
            mean, deviation = (scaling[key].to(x.device) for key in ("mean", "deviation"))
            return ((x - mean) / deviation).float(), *rest

        model.register_forward_pre_hook(standardize)
    return model.eval()
