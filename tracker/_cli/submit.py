import os
import shutil
import subprocess

import click

from tracker.errors import UsageError


class _Submit(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would drop the ``--`` that parts the options from the command."""
        at = args.index("--") if "--" in args else len(args)
        ours = [word for word in args[:at] if word in ("--dry-run", "-h", "--help")]
        ctx.meta["options"] = [word for word in args[:at] if word not in ours]
        return super().parse_args(ctx, [*ours, *args[at:]])


@click.command("submit", cls=_Submit, options_metavar="[--dry-run] [SBATCH OPTION]...")
@click.option("--dry-run", is_flag=True, help="Print the job script; do not submit it.")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
@click.pass_context
def command(ctx: click.Context, dry_run: bool, words: tuple[str, ...]) -> None:
    """Submit a SLURM job that saves before its time limit, and requeues itself until it ends."""
    from tracker._launch.slurm import job_script

    if not words:
        raise click.UsageError(
            "give the command after --, as in: tracker submit --time=4:00:00 -- python train.py"
        )
    script = os.fsencode(job_script(ctx.meta["options"], words))
    if dry_run:
        click.echo(script, nl=False)
    elif shutil.which("sbatch"):
        ctx.exit(subprocess.run(["sbatch"], input=script).returncode)
    else:
        raise UsageError(
            "there is no sbatch on PATH; submit from a SLURM cluster's login node, or print the "
            "job script with --dry-run"
        )
