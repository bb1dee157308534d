"""Turns what was sent to a terminal into the lines that stay on it."""

import re

#: Text between saving and restoring the cursor is drawn elsewhere, as the console's bars are.
_ELSEWHERE = re.compile(r"\x1b7[^\x1b]*+(?:\x1b[^78][^\x1b]*+)*+\x1b8")
#: A nested tqdm bar goes down some lines, draws itself and goes up again.
_NESTED_BAR = re.compile(r"\n{1,9}\r[^\n\x1b]*+(?:\x1b\[A)++")
_ERASE_LINE = "\x1b[2K"
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[0-Z])?")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_LONGEST_LINE = 2**16


class Lines:
    """Owns the unfinished line of one stream."""

    def __init__(self) -> None:
        self._rest = ""
        self._too_long = False

    def add(self, text: str) -> str:
        """Returns the lines that this text completes."""
        if self._too_long:
            _, newline, text = text.partition("\n")
            self._too_long = not newline
        if "\x1b" in text:
            text = _NESTED_BAR.sub("", _ELSEWHERE.sub("", text)).replace(_ERASE_LINE, "\r")
        *lines, rest = (self._rest + text).split("\n")
        self._rest = _last_drawn(rest) + "\r" * rest.endswith("\r")
        if len(self._rest) > _LONGEST_LINE:
            lines.append(self._rest)
            self._rest, self._too_long = "", True
        whole = "".join(_cut(_last_drawn(line)) + "\n" for line in lines)
        return _CONTROL.sub("", _ESCAPE.sub("", whole))

    def finish(self) -> str:
        return self.add("\n") if self._rest.strip() else ""


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


def _cut(line: str) -> str:
    # The last word goes too, since half of a secret would not be recognised.
    return (
        line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE].rpartition(" ")[0] + " [cut]"
    )
