"""The examples in docs/viewing.md run."""

import re
import shlex
from pathlib import Path

from click.testing import CliRunner

import tracker
from tracker._cli import cli
from tracker.events import SystemSample

MANUAL = Path(__file__).parents[2] / "docs" / "viewing.md"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL.read_text(), re.DOTALL)


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for index, lr in enumerate([1e-3, 3e-4]):
        config = {"lr": lr, "model": {"name": "resnet"}}
        with tracker.start(f"runs/lr{index}", config=config, plugins=[]) as run:
            run.tag(data="v2")
            run.emit(SystemSample(values={"gpu/0/memory": 5e9}))
            run.log({"loss": 0.5, "valid/loss": lr})
    commands = [shlex.split(line, comments=True) for line in "".join(blocks("sh")).splitlines()]
    assert len(commands) > 10
    for _, *arguments in commands:
        result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        assert result.exit_code == 0, arguments
        assert "lr" in result.stdout or "--output" in arguments
    exec(blocks("python")[0], {})
    assert capsys.readouterr().out.endswith("1 0.5\n")
