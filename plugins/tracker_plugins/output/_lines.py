"""Turns what was sent to a terminal into the lines that stay on it."""

import re

#: Text between saving and restoring the cursor is drawn elsewhere, as the console's bars are.
_ELSEWHERE = re.compile(r"\x1b7[^\x1b]*+(?:\x1b[^78][^\x1b]*+)*+\x1b8")
#: A nested tqdm bar goes down some lines, draws itself and goes up again.
_NESTED_BAR = re.compile(r"\n{1,9}\r[^\n\x1b]*+(?:\x1b\[A)++")
#: tqdm sends that in several pieces, so what may be its beginning has to wait for the rest.
_GOING_DOWN = re.compile(r"\n{1,9}(?:\r[^\r\n\x1b]*+)?")
_ERASE_LINE = "\x1b[2K"
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[0-Z])?")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_LONGEST_LINE = 2**16
_KEY_MARKER = re.compile(r"-----(BEGIN|END) [A-Z ]*PRIVATE KEY-----")
_LONGEST_KEY = 2**13


class Lines:
    """Owns the unfinished line of one stream, and the text that waits for what follows it."""

    def __init__(self) -> None:
        self._rest = ""
        self._too_long = False
        self._is_bar = False
        self._waiting = ""
        self._private_key = ""

    @property
    def unfinished(self) -> str:
        return self._private_key + _clean(_last_drawn(self._rest))

    def add(self, text: str) -> str:
        """Returns the lines that this text completes."""
        self._waiting += text
        if (self._is_bar or not self._rest) and _GOING_DOWN.fullmatch(self._waiting):
            return ""
        return self.release()

    def release(self) -> str:
        """Stops waiting for the rest of a nested bar."""
        text, self._waiting = self._waiting, ""
        if not text:
            return ""
        if self._too_long:
            _, newline, text = text.partition("\n")
            self._too_long = not newline
        if "\x1b" in text:
            text = _NESTED_BAR.sub("", _ELSEWHERE.sub("", text)).replace(_ERASE_LINE, "\r")
        *lines, rest = (self._rest + text).split("\n")
        self._is_bar = "\r" in rest or (self._is_bar and not lines)
        self._rest = _last_drawn(rest) + "\r" * rest.endswith("\r")
        if len(self._rest) > _LONGEST_LINE:
            lines.append(self._rest)
            self._rest, self._too_long = "", True
        if not lines:
            return ""
        return self._with_whole_keys(_clean("".join(_cut(_last_drawn(s)) + "\n" for s in lines)))

    def finish(self) -> str:
        lines, rest = self.release(), self.unfinished.rstrip("\n")
        return lines + (rest + "\n" if rest.strip() else "")

    def _with_whole_keys(self, lines: str) -> str:
        """Keeps the lines of a private key together, since one alone would not be recognised."""
        lines, self._private_key = self._private_key + lines, ""
        if len(lines) < _LONGEST_KEY and _KEY_MARKER.findall(lines)[-1:] == ["BEGIN"]:
            lines, self._private_key = "", lines
        return lines


def _clean(text: str) -> str:
    return _CONTROL.sub("", _ESCAPE.sub("", text))


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


def _cut(line: str) -> str:
    # The last word goes too, since half of a secret would not be recognised.
    return (
        line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE].rpartition(" ")[0] + " [cut]"
    )
