import inspect

import click

from tracker._cli import _completing
from tracker._cli._common import say
from tracker.errors import TrackerError


@click.command("plugins")
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=_completing.plugins)
def command(names: tuple[str, ...]) -> None:
    """List the installed plugins and their options."""
    from tracker._bus import CALLBACK_HOOKS, SINK_HOOKS
    from tracker._shared.plugins import DEFAULTS, RECORDERS, installed, load_class, options_model

    points = installed()
    for name in names or sorted(points):
        try:
            cls = load_class(name, points)
        except TrackerError as error:
            if names:
                raise
            say(f"{name}: {error}")
            continue
        specs = {"callback": CALLBACK_HOOKS, "sink": SINK_HOOKS}
        traits = [kind for kind, hooks in specs.items() if any(hasattr(cls, h) for h in hooks)]
        traits += ["on by default"] if name in (*DEFAULTS, *RECORDERS) else []
        traits += [f"from {dist.name}"] if (dist := points[name].dist) else []
        summary = (inspect.getdoc(cls) or "").partition("\n")[0]
        say(f"{name} ({', '.join(traits)})" + (f": {summary}" if summary else ""))
        model = options_model(cls)
        for key, field in (model.model_fields if model else {}).items():
            default = repr(field.get_default(call_default_factory=True))
            default = "(required)" if field.is_required() else default
            say(f"    {f'{key} = {default}':<32} {field.description or ''}".rstrip())
        click.echo()
