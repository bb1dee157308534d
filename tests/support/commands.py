"""Runs ``tracker`` commands in this process."""

import json

import pytest
from click.testing import CliRunner

from tracker._cli import cli


def invoke(*arguments, code=0, input=None):
    result = CliRunner().invoke(cli, list(map(str, arguments)), input, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
