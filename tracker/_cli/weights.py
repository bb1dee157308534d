import tempfile
from pathlib import Path

import click

import tracker
from tracker._cli._common import RUN, say
from tracker._shared.urls import location_of
from tracker.errors import UsageError


@click.command("weights")
@click.argument("run", type=RUN)
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.safetensors", help="The file to write.",
)  # fmt: skip
@click.option(
    "--which", help="best, last, final, a step or a file's name.  [default: best, or else last]"
)
@click.option("--name", help="The name that the model was attached under, if there are several.")
@click.option("--averaged", is_flag=True, help="Take the moving average of the weights.")
def command(run: Path, output: Path, which: str | None, name: str | None, averaged: bool) -> None:
    """Write a model's weights alone, as safetensors.

    They load into the plain model, even if it was trained with DDP, compiled or sharded.
    """
    from tracker._shared.config import flatten
    from tracker._shared.weights import is_average, write_weights

    if output.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt") or not output.parent.is_dir():
        raise UsageError(f"cannot write {output}; give FILE.safetensors in a folder that exists")
    record = tracker.load(location := location_of(run))
    undecided = any(each.candidates for each in tracker.checkpoints.kept(location))
    which = which or ("best" if record.best or undecided else "last")
    checkpoint = tracker.checkpoints.find(location, int(which) if which.isdecimal() else which)
    objects = tracker.checkpoints.read(location, checkpoint.path)
    metadata = {"run_id": record.id, "step": str(checkpoint.scored_step)}
    with tempfile.TemporaryDirectory(prefix=".weights-", dir=output.parent) as scratch:
        draft = Path(scratch, output.name)
        write_weights(objects, draft, metadata, name=name, averaged=averaged)
        draft.replace(output)
    say(f"Wrote the weights of step {checkpoint.scored_step:,} to {output}")
    if not (name or averaged) and any(is_average(*each) for each in objects.items()):
        scored = "ema" in objects and flatten(record.config).get("recipe.evaluate_ema")
        lead = "The run's scores are those of" if scored else "The run also has"
        say(f"{lead} a moving average of the weights, which --averaged writes.")
