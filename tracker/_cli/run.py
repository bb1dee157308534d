import os
import sys

import click

from tracker._cli._launching import LaunchOptions, launch_options

#: The core imports no integration, so this is only ever a name here.
_RUNNER = "tracker_integrations._script"


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--dir",
    metavar="DIR",
    envvar="TRACKER_DIR",
    help="The run's folder or URL. An unfinished run there goes on. Default: a new one in runs/.",
)
@click.option("--resume", is_flag=True, help="Go on with the run in DIR even if it is finished.")
@launch_options
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module's name, as for 'python -m'.")
@click.argument("script", type=click.Path(readable=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG]...")
def command(
    dir: str | None,
    resume: bool,
    launching: LaunchOptions,
    module: bool,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run a script, and start it again if it fails or hangs.

    The script may call tracker.start, or be an unedited one that logs to W&B, a SummaryWriter or
    MLflow. Everything after SCRIPT goes to the script, and the exit code is the script's. Under
    torchrun, use 'torchrun ... -m tracker run SCRIPT'.
    """
    from tracker._log.liveness import is_open
    from tracker._shared.files import run_path
    from tracker._shared.plugins import resolve
    from tracker._shared.rehearsal import Rehearsal
    from tracker._shared.resume_policy import refusal

    if not module and not os.path.isfile(script):
        raise click.UsageError(f"there is no file {script}; give a script, or a module with -m")
    if resume and not dir:
        raise click.UsageError("--resume needs the run's folder; give it with --dir")
    # The run opens at the script's first logging call, which is too late to learn of these.
    resolve([])
    if dir and os.environ.get("RANK", "0") == "0" and not Rehearsal.from_environment():
        folder = run_path(dir)
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise click.UsageError(f"{nearest} is not a folder that can be written; change --dir")
        if launching.nodes == 1 and is_open(folder):
            raise refusal(folder, "in_use")
    flags = [word for word in sys.orig_argv[1 : -len(sys.argv)] if word not in ("-m", "-c")]
    words = [*flags, "-P", "-m", _RUNNER, dir or "", "resume" * resume, *["-m"] * module, script]
    if launching.needs_launcher:
        raise click.exceptions.Exit(
            launching.launch([*words, *arguments], run_path(dir) if dir else None)
        )
    # A new interpreter takes this one's place, so the script gets its pid, signals and exit code.
    os.execv(sys.executable, [sys.executable, *words, *arguments])
