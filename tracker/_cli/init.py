import shlex
from pathlib import Path

import click

from tracker._cli._common import say
from tracker.errors import UsageError


@click.command("init")
@click.argument("config", type=click.Path(dir_okay=False, path_type=Path), default="config.yaml")
@click.option(
    "--data",
    type=click.Path(exists=True, path_type=Path),
    help="A folder with a subfolder of images per class, or an .npz file. Default: the digits.",
)
def command(config: Path, data: Path | None) -> None:
    """Write a commented config for `tracker train`. CONFIG is config.yaml by default."""
    from tracker.training._config._template import template

    text = template(config, data)
    config.parent.mkdir(parents=True, exist_ok=True)
    try:
        with config.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{config} is there already; give another name, or remove it") from None
    say(f"Wrote {config}. Train with: tracker train {shlex.quote(str(config))}")
