"""The ``tracker`` command.

Each module here whose name has no leading underscore exports one ``command``. They import only click
at the top, so that ``--help`` and shell completion stay quick.
"""

import os
import pkgutil
import sys
from importlib import import_module
from typing import Any

import click

from tracker._cli._common import print_error
from tracker._shared.text import choices

#: What a shell reports for any program whose output went to `head`.
_BROKEN_PIPE_EXIT = 141
_TASKS = {
    "Train": "demo init train run submit sweep flower",
    "Steer a run": "save stop rewind fork",
    "Look at runs": "ls show watch compare sql ui report",
    "Find a fault": "verify redo diff check",
    "Take results out": "get weights export replay sync",
    "Keep runs in order": "tag note cp rm prune import",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (module.name for module in pkgutil.iter_modules(__path__))
        return sorted(name.rstrip("_") for name in names if not name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module in pkgutil.iter_modules(__path__):
            if module.name.rstrip("_") == cmd_name and not cmd_name.startswith("_"):
                command: click.Command = import_module(f"{__name__}.{module.name}").command
                return command
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        commands = {name: self.get_command(ctx, name) for name in self.list_commands(ctx)}
        width = max(map(len, commands))
        groups = {task: names.split() for task, names in _TASKS.items()}
        for title, names in (groups | {"Other commands": list(commands)}).items():
            rows = [
                (name.ljust(width), command.get_short_help_str(formatter.width - width - 4))
                for name in names
                if (command := commands.pop(name, None))
            ]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args and not args[0].startswith("-") and not ctx.resilient_parsing:
            names = self.list_commands(ctx)
            if args[0] not in names:
                raise click.UsageError(f"no command {args[0]!r}; {choices(args[0], names)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would exit with 1, which means that a run failed
            raise click.exceptions.Exit(_BROKEN_PIPE_EXIT) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tracker-bus")
def cli() -> None:
    """Train, follow, compare and replay runs. Set TRACKER_DEBUG=1 to see tracebacks."""


def main() -> None:
    try:
        code = cli.main(prog_name="tracker", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = error.exit_code
    except click.Abort:
        code = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains as it exits
        code = _BROKEN_PIPE_EXIT
    except Exception as error:
        if os.environ.get("TRACKER_DEBUG"):
            raise

        print_error(error)
        code = error.exit_code if isinstance(error, click.ClickException) else 1
    sys.exit(code if isinstance(code, int) else 0)
