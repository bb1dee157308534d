import click


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options, runs and metrics in a shell.

    \b
    bash, in ~/.bashrc:  eval "$(tracker completion bash)"
    zsh, in ~/.zshrc:    eval "$(tracker completion zsh)"
    fish, once:          tracker completion fish > ~/.config/fish/completions/tracker.fish
    """
    from click.shell_completion import BashComplete, FishComplete, ZshComplete

    completer = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}[shell]
    click.echo(completer(context.find_root().command, {}, "tracker", "_TRACKER_COMPLETE").source())
