"""``Recipe``: every choice that the built-in loops make, checked before anything runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PrivateAttr, model_validator

from tracker.training._fields import (
    AS_TEXT,
    LOWER_CASE,
    ONE_OR_MANY,
    Blocks,
    Count,
    Function,
    Real,
    Settings,
    function_or,
    with_message,
)

_Choice = str | Callable[..., Any]
_Positive = Annotated[Count, Field(ge=1)]
_Fraction = Annotated[Real, Field(ge=0, lt=1)]
_OPTIMIZERS = ("adam", "adamw", "sgd", "rmsprop")
_SCHEDULES = ("constant", "step", "exponential", "polynomial", "cosine")
_COMPILE_MODES = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
_Compile = Annotated[
    bool | _COMPILE_MODES,
    with_message(f"choose from: true, false, {', '.join(get_args(_COMPILE_MODES))}"),
]
_Which = Annotated[Count | str, with_message("give last, best, final, a file's name or a step")]


class Transfer(Settings):
    """Weights to start from. A run that resumes from its own checkpoint does not load them."""

    source: Path = Field(description="A run folder, or a file of weights saved by torch.save.")
    checkpoint: _Which = Field(
        default="last", description="Of a run: last, best, final, a file's name or a step."
    )
    nth: Count | None = Field(
        default=None, description="Or the n-th kept checkpoint: 1 is the oldest, -1 the newest."
    )
    blocks: Blocks = Field(default=(), description="Load only these blocks; none means all.")
    averaged: bool = Field(default=False, description="Load the moving average of the weights.")
    start_epoch: Count = Field(default=1, ge=1, description="The number of the first epoch.")
    carry_curve: bool = Field(
        default=False, description="Copy the source run's metrics from before start_epoch."
    )
    #: Where a config found ``source``. That stays as written, to read the same from any folder.
    _found: Path | None = PrivateAttr(default=None)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.nth == 0:
            raise ValueError("nth is 0; count from 1 for the oldest, or from -1 for the newest")
        if self.nth is not None and self.checkpoint != "last":
            raise ValueError("both checkpoint and nth choose a checkpoint; give one")
        if self.carry_curve and self.start_epoch == 1:
            raise ValueError("carry_curve copies the epochs before start_epoch; set that too")
        return self


class Recipe(Settings):
    """How to train. Everything beyond a constant rate is off until asked for.

    Wherever a function is taken, so is the text ``"module:callable"``.
    """

    epochs: Count = Field(default=10, ge=0, description="Train until this epoch of the run.")
    steps: Count | None = Field(
        default=None, ge=1, description="Train until this step of the run, in place of epochs."
    )
    batch_size: Count = Field(default=64, ge=1, description="Samples per update, over all ranks.")
    lr: Real = Field(default=1e-3, ge=0, description="Learning rate.")
    optimizer: Annotated[_Choice, function_or(*_OPTIMIZERS), AS_TEXT] = Field(
        default="adam", description="adam, adamw, sgd, rmsprop, or a function of (parameters, lr=)."
    )
    seed: Count = Field(
        default=0, ge=0, lt=2**63, description="Seeds the order of samples and all random draws."
    )
    step: Function = Field(
        default=None,
        description="A function of (model, batch) that gives the loss; else classification.",
    )

    # Data
    shuffle: bool = Field(default=True, description="A new order of samples in each epoch.")
    drop_last: bool = Field(default=False, description="Leave out an epoch's last, smaller batch.")
    workers: Count = Field(default=0, ge=0, le=1024, description="Loading processes per rank.")
    collate: Function = Field(
        default=None, description="Makes a batch from a list of samples; else torch's default."
    )

    # Optimizer
    momentum: _Fraction = Field(default=0.9, description="Of sgd (Nesterov) and rmsprop.")
    rmsprop_decay: _Fraction = Field(default=0.9, description="Of rmsprop's mean square.")
    betas: tuple[_Fraction, _Fraction] = Field(
        default=(0.9, 0.999), description="Of adam and adamw."
    )
    eps: Real = Field(default=1e-8, gt=0, description="Of adam, adamw and rmsprop.")
    amsgrad: bool = Field(default=False, description="Of adam and adamw.")
    weight_decay: Real = Field(
        default=0.0, ge=0, description="The optimizer's own: coupled, except in adamw."
    )

    # Schedule
    schedule: Annotated[_Choice, function_or(*_SCHEDULES), AS_TEXT] = Field(
        default="constant",
        description="constant, step, exponential, polynomial, cosine, or a function of (optimizer).",
    )
    warmup_epochs: Real = Field(default=0.0, ge=0, description="Epochs of linear warm-up.")
    warmup_steps: Count = Field(default=0, ge=0, description="Or steps of it.")
    linear_scaling: bool = Field(default=False, description="Scale lr and decay by batch_size/256.")
    milestones: Annotated[tuple[_Positive, ...], ONE_OR_MANY] = Field(
        default=(), description="step: the rate drops after each of these epochs."
    )
    factor: Real | None = Field(
        default=None, gt=0, description="Size of a drop: 0.1 for step, 0.94 for exponential."
    )
    every: Real = Field(default=2.0, gt=0, description="exponential: epochs per factor.")
    power: Real = Field(default=1.0, gt=0, description="polynomial: the exponent.")
    restarts: Count = Field(default=0, ge=0, description="cosine: returns to the full rate.")
    scheduler_interval: Annotated[Literal["step", "epoch"], LOWER_CASE] = Field(
        default="step", description="When a scheduler of your own advances."
    )

    # Decoupled decay
    decay: Real = Field(default=0.0, ge=0, description="Decoupled decay, after each update.")
    decay_kind: Annotated[Literal["l2", "l1", "pseudo_huber"], LOWER_CASE] = Field(
        default="l2", description="l2, l1 or pseudo_huber."
    )
    huber_delta: Real = Field(default=1.0, gt=0, description="Where pseudo_huber turns l2 to l1.")
    decay_scheduled: bool = Field(default=True, description="The decay follows the schedule.")
    decay_all: bool = Field(default=False, description="Decay biases and norm parameters too.")

    # The update
    precision: Annotated[Literal["fp32", "bf16", "fp16"], LOWER_CASE] = Field(
        default="fp32", description="fp32, or mixed precision with bf16 or fp16."
    )
    loss_scale: Real | None = Field(
        default=None, gt=0, description="A static loss scale; without one, fp16 scales dynamically."
    )
    clip_norm: Real | None = Field(default=None, gt=0, description="Largest global gradient norm.")
    accumulate: Count = Field(
        default=1, ge=1, description="Micro-batches that each rank cuts its share of a batch into."
    )
    ema: Real | None = Field(
        default=None, gt=0, lt=1, description="Decay of a moving average of the weights."
    )
    freeze: Blocks = Field(default=(), description="Blocks whose weights and statistics stay.")

    # Evaluation
    valid_every_epochs: Count = Field(default=1, ge=1, description="Epochs between validations.")
    valid_every_steps: Count | None = Field(
        default=None, ge=1, description="Steps between validations, in place of epochs."
    )
    evaluate_train: bool = Field(default=False, description="Score the training data at each one.")
    test_every_epochs: _Positive | None = Field(default=None, description="Epochs between tests.")
    evaluate_ema: bool = Field(default=True, description="Evaluate the moving average, if kept.")
    score: Annotated[_Choice | None, function_or(None, any_name=True), AS_TEXT] = Field(
        default=None,
        description="What ranks weights: a value of the step, or a function of (outputs, targets).",
    )
    score_mode: Annotated[Literal["min", "max"] | None, LOWER_CASE] = Field(
        default=None, description="Which way the score is better; known for accuracy and loss."
    )
    save_predictions: bool = Field(default=False, description="Keep each evaluation's outputs.")
    max_predictions: _Positive | None = Field(default=None, description="Keep only this many rows.")
    mc_dropout: Count | None = Field(
        default=None, ge=2, description="Evaluate the mean of this many passes with dropout on."
    )

    # The rest
    transfer: Transfer | None = Field(default=None, description="Weights to start from.")
    device: str = Field(
        default="auto",
        pattern=r"^[a-z]+(:\d+)?$",
        description="auto (CUDA when there is one), cpu, cuda:1, mps and so on.",
    )
    compile: _Compile = Field(
        default=False, description="Use torch.compile: true, or a mode such as reduce-overhead."
    )
    shard: bool = Field(
        default=False, description="Across ranks: shard the model with FSDP, and do not copy it."
    )
    find_unused_parameters: bool = Field(
        default=False, description="Across ranks: allow parameters that a step does not use."
    )
    test_drive: Count = Field(
        default=0, ge=0, description="Steps to time and trace before training, changing nothing."
    )
    trace_steps: tuple[_Positive, _Positive] | None = Field(
        default=None, description="The first and last step to record in a Chrome trace."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.schedule == "step" and not self.milestones:
            raise ValueError("the step schedule needs milestones, such as [30, 60]")
        if self.milestones and self.schedule != "step":
            raise ValueError("milestones belong to the step schedule; set schedule to step")
        if self.warmup_epochs and self.warmup_steps:
            raise ValueError("give warmup_epochs or warmup_steps, not both")
        if callable(self.schedule) and (self.warmup_epochs or self.warmup_steps):
            name = "warmup_steps" if self.warmup_steps else "warmup_epochs"
            raise ValueError(f"{name} is for the built-in schedules; put it in your own")
        if self.steps and self.valid_every_epochs != 1:
            raise ValueError("with steps there are no epochs to count; give valid_every_steps")
        if self.steps and self.test_every_epochs:
            raise ValueError("with steps there are no epochs; leave test_every_epochs out")
        if self.steps and self.transfer and self.transfer.start_epoch > 1:
            raise ValueError("with steps there are no epochs; leave transfer.start_epoch out")
        if self.shard and self.compile:
            raise ValueError("shard cannot compile the whole step; call .compile() on each block")
        if self.shard and self.find_unused_parameters:
            raise ValueError(
                "with shard all ranks must use the same parameters; leave find_unused_parameters out"
            )
        if self.score not in (None, "accuracy", "loss") and self.score_mode is None:
            raise ValueError("score needs a direction; set score_mode to min or max")
        if self.score is None and self.score_mode is not None:
            raise ValueError("score_mode is the direction of score; set score too")
        if self.valid_every_steps and self.valid_every_epochs != 1:
            raise ValueError("give valid_every_steps or valid_every_epochs, not both")
        if self.trace_steps and self.trace_steps[0] > self.trace_steps[1]:
            raise ValueError("trace_steps ends before it begins; give [first, last]")
        if self.transfer and self.transfer.start_epoch > max(1, self.epochs):
            raise ValueError("transfer.start_epoch is after the last epoch; raise epochs")
        return self
