"""Installing packages offline, into folders of a test's own."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def succeed(*command, **options):
    """The command's output."""
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, f"{words}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def pip_install(*arguments, python=sys.executable, **options):
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    succeed(python, "-m", "pip", "install", *offline, "--no-cache-dir", *arguments, **options)
