"""Builds a config's Flower apps. Flower starts a process per message, so heavy imports are lazy."""

import shlex
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from tracker.errors import UsageError
from tracker_integrations.flower._names import GREETING


def server_app(config: Path) -> ServerApp:
    """Runs the config's rounds over the connected nodes, and records them in its run folder."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        from tracker_integrations.flower._hosts import serve_config

        resume = context.run_config.get("resume") is True
        serve_config(grid, config, _overrides(context), resume)

    return app


def client_app(config: Path) -> ClientApp:
    """Answers as the client that the node config names with ``client``, from its ``data``."""
    app = ClientApp()

    @app.query()
    def greet(message: Message, context: Context) -> Message:
        greeting = ConfigRecord({"client": _name(context)})
        return Message(RecordDict({GREETING: greeting}), reply_to=message)

    @app.train()
    def answer(message: Message, context: Context) -> Message:
        from tracker_integrations.flower._hosts import answer_config

        content = answer_config(
            message.content, context, config, _overrides(context), _name(context)
        )
        return Message(content, reply_to=message)

    return app


def _overrides(context: Context) -> list[str]:
    """Returns the run's overrides. ``root`` is reset, since the app holds the config's modules."""
    return ["root=.", *shlex.split(str(context.run_config.get("overrides", "")))]


def _name(context: Context) -> str:
    name = context.node_config.get("client", context.node_config.get("partition-id"))
    if name is None:
        raise UsageError("""the node has no name; start it with --node-config 'client="NAME"'""")
    return str(name)
