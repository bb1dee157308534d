import click

from tracker._cli._common import print_error, say


@click.command("verify", context_settings={"allow_interspersed_args": False})
@click.option(
    "--steps", type=click.IntRange(2), default=12, show_default=True, metavar="N",
    help="How far each start trains.",
)  # fmt: skip
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(steps: int, words: tuple[str, ...]) -> None:
    """Find out in a minute whether a script would survive an interruption.

    It runs COMMAND for a few steps in a scratch folder: twice straight through, and once stopped and
    resumed. It exits with 0 if they agree, and otherwise with 1 and the cause.
    """
    from tracker._rehearsal.take import DidNotTrain
    from tracker._rehearsal.verify import verify

    try:
        is_sound = verify(words, steps, say)
    except DidNotTrain as error:
        for line in error.output:
            say(line, err=True)
        print_error(error)
        is_sound = False
    raise click.exceptions.Exit(0 if is_sound else 1)
