"""Messages for people, and keeping users' text inert where it is shown."""

import difflib
import logging
import os
import re
import traceback
from collections.abc import Iterable

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_CHOICES = 30


def printable(text: str) -> str:
    """Returns one line that cannot steer a terminal, with control characters as escapes."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def encodable(text: str) -> str:
    """Writes lone surrogates, such as those in an undecodable file name, as escapes."""
    return text.encode("utf-8", "backslashreplace").decode()


def spreadsheet_safe(text: str) -> str:
    """Returns a CSV cell that a spreadsheet shows as text rather than runs as a formula."""
    return "'" + text if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text


def warn(message: str) -> None:
    """Tells the user through the ``tracker`` logger. Unlike ``warnings``, it can never raise."""
    logging.getLogger("tracker").warning("tracker: %s", printable(message))


def describe(error: BaseException) -> str:
    """Returns an exception's type and message."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def locate(error: BaseException) -> str:
    """Describes an exception, with the last line that it reached in the plugin's own file."""
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame.filename for frame in frames if not frame.filename.startswith(ours)]
    lines = [frame.lineno for frame in frames if theirs and frame.filename == theirs[0]]
    return describe(error) + (f" (at {theirs[0]}:{lines[-1]})" if lines else "")


def choices(wrong: str, valid: Iterable[str]) -> str:
    """Suggests the valid name that is nearest to a wrong one, and lists them all."""
    names = sorted(valid)
    if not names:
        return "there are none"
    listed = ", ".join(names[:_MOST_CHOICES]) + (", ..." if len(names) > _MOST_CHOICES else "")
    nearest = difflib.get_close_matches(wrong.lower(), names, n=1)
    return (f"did you mean {nearest[0]!r}? " if nearest else "") + f"choose from: {listed}"
