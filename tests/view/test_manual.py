"""The examples in docs/viewing.md run."""

import shlex

from click.testing import CliRunner

import tracker
from support.manual import blocks
from tracker._cli import cli
from tracker.events import SystemSample


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for index, lr in enumerate([1e-3, 3e-4]):
        config = {"lr": lr, "model": {"name": "resnet"}}
        with tracker.start(f"runs/lr{index}", config=config, plugins=[]) as run:
            run.tag(data="v2")
            run.emit(SystemSample(values={"gpu/0/memory": 5e9}))
            run.log({"loss": 0.5, "valid/loss": lr})
    commands = [
        shlex.split(line, comments=True)
        for line in "".join(blocks("docs/viewing.md", "sh")).splitlines()
    ]
    assert len(commands) > 10
    for _, *arguments in commands:
        result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        assert result.exit_code == 0, arguments
        assert "lr" in result.stdout or "--output" in arguments
    exec(blocks("docs/viewing.md", "python")[0], {})
    assert capsys.readouterr().out.endswith("1 0.5\n")
