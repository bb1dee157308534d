"""Starts training from the weights in another run or a file, and copies that run's curves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tracker import Run, checkpoints, load
from tracker._shared.models import unwrap, without_compile_prefix
from tracker.errors import CheckpointError, LogError, UsageError
from tracker.events import Alert, EpochEnd, Metrics, PassEnd
from tracker.training._blocks import check_blocks, within
from tracker.training._recipe import Transfer

_MOST_LISTED = 8


def source_of(transfer: Transfer) -> Path:
    path = transfer._found or transfer.source.expanduser()
    return load(path).dir if "@" in path.name and not path.exists() else path


def load_weights(run: Run, model: nn.Module, transfer: Transfer) -> None:
    """Loads what fits, and records the rest. Across ranks, only rank 0 need call it."""
    model = unwrap(model)
    report = load_what_fits(model, transfer)
    lines = [f"{kind}: {', '.join(names) or 'none'}" for kind, names in report.items()]
    run.log_text("transfer", "\n".join(lines))
    complete = not (report["missing"] or report["shape-mismatched"])
    message = f"transfer from {transfer.source}: {_summary(report)}"
    run.emit(Alert(kind="transfer", message=message, level="info" if complete else "warning"))

    ours = run.config.get("class_names")
    if isinstance(ours, list) and _head(model, len(ours)) in report["loaded"]:
        theirs = _class_names(source_of(transfer))
        if isinstance(theirs, list) and theirs != ours:
            message = (
                f"the head from {transfer.source} was trained for the classes{_some(theirs)}, and "
                f"its outputs now stand for{_some(ours)}; put the classes in that order, or leave "
                "the head out of transfer.blocks"
            )
            run.emit(Alert(kind="transfer", message=message))


def _head(model: nn.Module, classes: int) -> str | None:
    """Guesses the output layer: the last parameter with a row for each class, or else the last."""
    named = {n: each for n, each in model.named_parameters() if not nn.parameter.is_lazy(each)}
    likely = [name for name, each in named.items() if each.shape[:1] == (classes,)]
    return next(reversed(likely or list(named)), None)


def _class_names(source: Path) -> object:
    """Returns the class names of a run, or of the run that holds a checkpoint file."""
    try:
        return load(source if source.is_dir() else source.parent.parent).config.get("class_names")
    except LogError:
        return None


def load_what_fits(model: nn.Module, transfer: Transfer) -> dict[str, list[str]]:
    """Loads the weights that fit, and lists all names as loaded, unused, missing or mismatched."""
    check_blocks(model, transfer.blocks, "transfer.blocks")
    own = model.state_dict()
    offered = _read(transfer)
    if not offered.keys() & own.keys():  # saved from inside DDP
        offered = {name.removeprefix("module."): value for name, value in offered.items()}
    wanted = [name for name in own if not transfer.blocks or within(name, transfer.blocks)]
    fitting = {n: offered[n] for n in wanted if n in offered and _fits(offered[n], own[n])}
    clashing = [name for name in wanted if name in offered and name not in fitting]
    report = {
        "loaded": list(fitting),
        "unused": [name for name in offered if name not in fitting and name not in clashing],
        "missing": [name for name in wanted if name not in offered],
        "shape-mismatched": [f"{n} {_shape(offered[n])} -> {_shape(own[n])}" for n in clashing],
    }
    summary = _summary(report)
    if not fitting:
        raise CheckpointError(
            f"nothing in {transfer.source} fits the model ({summary}); check the source and blocks"
        )
    matrices = _matrices(model, fitting).intersection(wanted)
    if matrices and matrices.isdisjoint(fitting):  # a bias may fit another model by chance
        raise CheckpointError(
            f"no weight of more than one dimension in {transfer.source} fits the model "
            f"({summary}); check the source, or name the blocks that you want in blocks"
        )
    model.load_state_dict(own | fitting)
    return report


def _summary(report: Mapping[str, list[str]]) -> str:
    return "; ".join(f"{len(names)} {kind}{_some(names)}" for kind, names in report.items())


def _matrices(model: nn.Module, fitting: Mapping[str, Any]) -> set[str]:
    """Names the weights of more than one dimension. A lazy one takes the shape of what is loaded."""
    parameters = model.named_parameters(remove_duplicate=False)
    weights = {name: fitting.get(name, each) for name, each in parameters}
    return {name for name, w in weights.items() if not nn.parameter.is_lazy(w) and w.ndim > 1}


def _fits(offered: Any, own: Any) -> bool:
    return nn.parameter.is_lazy(own) or _shape(offered) == _shape(own)


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, Tensor) else None


def _some(names: list[Any]) -> str:
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return f" ({', '.join(map(str, names[:_MOST_LISTED]))}{more})" if names else ""


def _read(transfer: Transfer) -> dict[str, Any]:
    source = source_of(transfer)
    is_run = source.is_dir()
    held = checkpoints.read(source, _which(source, transfer)) if is_run else _read_file(source)
    keys = ("ema",) if transfer.averaged else ("model", "state_dict", "model_state_dict")
    weights = next((held[key] for key in keys if isinstance(held.get(key), Mapping)), None)
    if weights is None and transfer.averaged:
        raise CheckpointError(f"{source} holds no averaged weights ('ema'); turn averaged off")
    if weights is None and not any(isinstance(value, Tensor) for value in held.values()):
        raise CheckpointError(
            f"{source} holds {_some(list(map(str, held))).strip()} and no 'model'"
        )
    return {without_compile_prefix(str(name)): value for name, value in (weights or held).items()}


def _which(source: Path, transfer: Transfer) -> str | int:
    if transfer.nth is None:
        return "last" if transfer.checkpoint == "latest" else transfer.checkpoint
    kept = checkpoints.kept(source)
    if abs(transfer.nth) > len(kept):
        names = ", ".join(Path(each.path).name for each in kept) or "none"
        raise CheckpointError(f"{source} has no checkpoint number {transfer.nth}; it has {names}")
    return kept[transfer.nth - (transfer.nth > 0)].path


def _read_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise CheckpointError(f"{path} does not exist; give a run folder or a file of weights")
    advice = "save it with torch.save(model.state_dict(), path)"
    try:
        held = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise CheckpointError(f"{path} cannot be read as plain weights; {advice}") from error
    if not isinstance(held, Mapping):
        raise CheckpointError(f"{path} holds a {type(held).__name__}; {advice}")
    if {"format", "incomplete"} <= held.keys():
        return checkpoints.read(path.parent.parent, path.name)
    return dict(held["objects"] if {"format", "objects"} <= held.keys() else held)  # one of ours


def carry_curve(run: Run, transfer: Transfer) -> int:
    """Copies the source's epochs before ``start_epoch``, and returns the step they end at."""
    if not source_of(transfer).is_dir():
        raise UsageError(f"carry_curve needs a run folder, and {transfer.source} is a file")
    record, last = load(source_of(transfer)), transfer.start_epoch - 1
    ends = {e.epoch: e.step for e in record.events() if isinstance(e, EpochEnd)}
    if last not in ends:
        raise UsageError(
            f"{transfer.source} finished {max(ends, default=0)} epochs, so there is no curve up to "
            f"start_epoch {transfer.start_epoch}; lower that, or turn carry_curve off"
        )
    for event in record.events():
        if isinstance(event, Metrics | PassEnd | EpochEnd):
            run.emit(event)
        if isinstance(event, EpochEnd) and event.epoch == last:
            break
    return ends[last]
