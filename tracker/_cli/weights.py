import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tracker
from tracker._cli._common import RUN, print_warning, say
from tracker._shared.urls import location_of
from tracker.errors import CheckpointError, UsageError

if TYPE_CHECKING:
    from tracker.events import Checkpoint

_PEFT_FILE = "adapter_model.safetensors"


@click.command("weights")
@click.argument("run", type=RUN)
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), metavar="FILE.safetensors",
    help="The file to write. For a PEFT model's --trainable, give a folder.",
)  # fmt: skip
@click.option(
    "--which", help="best, last, final, a step or a file's name.  [default: best, or else last]"
)
@click.option("--name", help="The name that the model was attached under, if there are several.")
@click.option("--averaged", is_flag=True, help="Take the moving average of the weights.")
@click.option("--trainable", is_flag=True, help="Only what training changed, such as an adapter.")
def command(
    run: Path, output: Path, which: str | None, name: str | None, averaged: bool, trainable: bool
) -> None:
    """Write a model's weights alone, as safetensors.

    They load into the plain model, even if it was trained with DDP, compiled or sharded.
    """
    from tracker._shared.adapter_weights import write_adapters
    from tracker._shared.config import flatten
    from tracker._shared.weights import is_average, model_name, write_weights

    cannot_write = UsageError(
        f"cannot write {output}; give FILE.safetensors in a folder that exists"
    )
    if output.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt") or not output.parent.is_dir():
        raise cannot_write
    record = tracker.load(location := location_of(run))
    undecided = any(each.candidates for each in tracker.checkpoints.kept(location))
    which = which or ("best" if record.best or undecided else "last")
    checkpoint = tracker.checkpoints.find(location, int(which) if which.isdecimal() else which)
    objects = tracker.checkpoints.read(location, checkpoint.path)
    chosen, adapters = model_name(objects, name, averaged=averaged), None
    state = objects[chosen]
    if trainable:
        state, adapters = _trained(run.resolve(), checkpoint, chosen, state)
    if adapters and output.suffix.lower() != ".safetensors":
        output.mkdir(exist_ok=True)
        output /= _PEFT_FILE
    if output.is_dir():
        raise cannot_write
    metadata = {"run_id": record.id, "step": str(checkpoint.scored_step)}
    with tempfile.TemporaryDirectory(prefix=".weights-", dir=output.parent) as scratch:
        draft = Path(scratch, output.name)
        if adapters:
            write_adapters(state, adapters, draft, metadata, with_config=output.name == _PEFT_FILE)
        else:
            write_weights({chosen: state}, draft, metadata, name=chosen)
        for file in filter(Path.is_file, sorted(Path(scratch).rglob("*"))):
            (target := output.parent / file.relative_to(scratch)).parent.mkdir(exist_ok=True)
            file.replace(target)
    what = "adapter" if adapters else "trained weights" if trainable else "weights"
    say(f"Wrote the {what} of step {checkpoint.scored_step:,} to {output}")
    if not (name or averaged) and any(is_average(*each) for each in objects.items()):
        scored = "ema" in objects and flatten(record.config).get("recipe.evaluate_ema")
        lead = "The run's scores are those of" if scored else "The run also has"
        say(f"{lead} a moving average of the weights, which --averaged writes.")


def _trained(run: Path, checkpoint: "Checkpoint", name: str, state: Any) -> tuple[Any, Any]:
    """Returns the state to write from, and PEFT's adapters if the model has any."""
    from tracker._checkpoints import loading
    from tracker._state.trained import changed_in

    ranks = [each.get("trained", {}) for each in loading.read(run, checkpoint)["ranks"]]
    initial = [each["initial"][name] for each in ranks if name in each.get("initial", ())]
    adapters = ranks[0].get("adapters", {}).get(name)
    changed = changed_in(state, initial) if initial else None
    if changed is None and not adapters:
        raise CheckpointError(
            f"the run does not know how {name!r} began, since it is no nn.Module, was resumed on "
            "fewer ranks, or was first trained by an earlier release; leave out --trainable"
        )
    if not adapters:
        if not changed:
            raise CheckpointError(f"training has not changed {name!r}; leave out --trainable")
        return changed, None
    own = {key for each in adapters.values() for key in each["keys"].values()}
    if others := {*(changed or ())} - own:
        print_warning(
            f"training also changed {len(others)} tensors outside the adapter, such as {min(others)}"
        )
    return state, adapters
