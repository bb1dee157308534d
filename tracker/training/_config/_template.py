"""The config that ``tracker init`` writes. Its lists of options come from the models themselves."""

import json
import os
from pathlib import Path

from pydantic import BaseModel

from tracker._shared.yaml import dump_yaml
from tracker.errors import UsageError
from tracker.training._config._data import npz
from tracker.training._config._npz import read_npz
from tracker.training._recipe import Recipe
from tracker.training.federated._settings import Federation

_COMMENT_COLUMN = 32
_TEMPLATE = """\
# Train with `tracker train FILE`, and run the same command again to resume.
# Any setting can be changed on the command line: recipe.lr=0.01 run=runs/second
# Settings that are commented out show their defaults.

{run}

data:
{data}
  # valid: 0.2                  # The share of each class to validate on, unless there is a split.
  # test: 0.0                   # The share to score once, at the end.
  # seed: 0                     # Of the split.

model:
  name: {model:<24}# linear, mlp, cnn, resnet, or module:callable with its options.
  # dropout: 0.0

# augment:                      # Random changes to training pictures, each up to this much.
#   flip: false
#   shift: 0.1                  # A share of the side.
#   rotate: 0.0                 # Degrees.
#   zoom: 0.0
#   brightness: 0.0
#   contrast: 0.0

recipe:
{recipe}

plugins:                        # `tracker plugins` lists them all, with their options.
  - console
  - tensorboard
  - stats
  - checkpoint                  # Without it, a rerun starts from the beginning.
  - summaries                   # Copies a few input images into the run and its sinks.
  #                               For private data, write it as summaries: {{images: 0}}
  - plots
  - provenance: {{max_diff_bytes: 0}}
  - system
  - alerts: {{record_end: false}}
  # - mlflow
  # - early_stop: {{patience: 5}}

# federated:                    # Federated averaging, in place of training on all the data at once.
#   clients: 6                  # How many share the data, or a data section for each by name.
{federated}
"""
_DIGITS = (
    "  name: digits                  # digits, breast_cancer, folder, npz or module:callable.\n"
    "  # For your own pictures: name: folder, and path: a folder with a subfolder for each class."
)
_FOLDER = """\
  name: folder
  {path}
  # size: 64                    # Pictures are scaled and cropped to a square of this side.
  # grayscale: false
  # range: null                 # [low, high]: black and white in 16-bit and float images."""
_NPZ = """\
  name: npz
  {path}
  # standardize: false          # Give each feature a mean of 0 and a deviation of 1."""


def template(config: Path, data: Path | None) -> str:
    section, name = _DIGITS, "digits"
    if data:
        if not data.is_dir() and data.suffix.lower() != ".npz":
            raise UsageError(f"{data} is not data; give a folder of images or an .npz file")
        path = data if data.is_absolute() else os.path.relpath(data, config.parent)
        section = (_FOLDER if data.is_dir() else _NPZ).format(path=_setting("path", str(path)))
        name = data.resolve().stem
    recipe = _options(Recipe, "  # ", active=("epochs", "batch_size", "lr", "optimizer"))
    if data and not data.is_dir() and _has_amounts(data):
        section = section.replace("# standardize: false", "standardize: true   ")
        recipe = recipe.replace("# step: null    ", "step: regression")
    return _TEMPLATE.format(
        run=_setting("run", f"runs/{name if config.stem == 'config' else config.stem}"),
        data=section,
        model="mlp" if data and not data.is_dir() else "cnn",
        recipe=recipe,
        federated=_options(Federation, "#   "),
    )


def _has_amounts(path: Path) -> bool:
    """Whether the targets are no classes. A file that cannot be read is for training to refuse."""
    try:
        read_npz(path)
    except UsageError:
        return False
    try:
        return npz(path=path, valid=0).classes is None
    except UsageError:
        return True  # they are whole numbers, and too many for classes


def _setting(key: str, value: str) -> str:
    return dump_yaml({key: value}).rstrip().replace("\n", "\n  ")  # a long value may be folded


def _options(model: type[BaseModel], indent: str, active: tuple[str, ...] = ()) -> str:
    lines = []
    for name, field in model.model_fields.items():
        if not field.is_required():
            value = field.default if isinstance(field.default, str) else json.dumps(field.default)
            setting = f"{'  ' if name in active else indent}{name}: {value} "
            lines.append(f"{setting:<{_COMMENT_COLUMN}}# {field.description}")
    return "\n".join(lines)
