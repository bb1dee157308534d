"""The options of the summaries plugin."""

from collections.abc import Callable
from typing import Any

from pydantic import Field, ImportString

from tracker import plugin

STEPS_WITHOUT_EPOCHS = 100


class SummariesOptions(plugin.Options):
    every_steps: int | None = Field(None, ge=1, description="Steps between summaries.")
    every_epochs: int | None = Field(
        None,
        ge=1,
        description="Epochs between summaries, taken at the epoch's first step. With neither "
        f"interval: each epoch, or every {STEPS_WITHOUT_EPOCHS} steps in a loop without epochs.",
    )
    histograms: bool = Field(True, description="A histogram of each block's weights.")
    layers: bool = Field(False, description="Each block's gradient, update and activations.")
    depth: int = Field(1, ge=1, description="How many levels down the model's blocks are.")
    bins: int = Field(64, ge=1, le=4096, description="Bins in a histogram.")
    images: int = Field(4, ge=0, le=64, description="How many images of the batch to keep.")
    graph: bool = Field(True, description="Record the model's graph, once.")
    trace: bool = Field(False, description="Keep a Chrome trace of the step after each summary.")
    debug: ImportString[Callable[..., Any]] | None = Field(
        None,
        description="A function, or module:callable, from (model, batch) to a mapping of "
        "numbers, images, tensors and text.",
    )
