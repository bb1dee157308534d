"""Masks what looks like a secret in a diff, and leaves all other lines fit for ``git apply``."""

import functools
import re

from tracker.plugin import is_secret, mask_text

_MASK = "***"
# Matches `key =`, `"key":`, `env["KEY"] =` and `--key`, and `key: str =` if a quote follows.
_KEY = re.compile(
    r"""(?<![\w.])(?P<key>\w[\w.-]{0,80}+)["']?\]?\s{0,40}+"""
    r"""(?::\s?[\w |\[\]]{1,40}+=(?=\s*+["'])|[:=])\s*+"""
    r"""|(?<!\w)--(?P<flag>\w[\w-]{0,80}+)\s++"""
)
_QUOTED = re.compile(r"""[bfr]?("{3}|'{3}|["'])(?P<value>(?:\\.|(?!\1).)++)""")
_BARE = re.compile(r"""(?P<value>[^\s"'](?:[^\r\n]*[^\s\\])?)""")
_PRIVATE_KEY = re.compile(r"-----(BEGIN|END) [A-Z ]*PRIVATE KEY-----")
_is_secret = functools.lru_cache(maxsize=4096)(is_secret)


def mask_diff(diff: str) -> str:
    lines, is_code, in_key = [], False, False
    for line in diff.split("\n"):
        if line.startswith("diff --git "):
            is_code, in_key = line.endswith((".py", ".pyi")), False
        elif markers := _PRIVATE_KEY.findall(line):
            line, in_key = line[:1] + _MASK, markers[-1] == "BEGIN"
        elif in_key and line.startswith(("+", "-", " ")):
            line = line[:1] + _MASK
        else:
            line = _mask_line(mask_text(line), is_code)
        lines.append(line)
    return "\n".join(lines)


def _mask_line(line: str, is_code: bool) -> str:
    kept, start = [], 0
    for key in _KEY.finditer(line):
        if key.start() < start or not _is_secret(key["key"] or key["flag"]):
            continue
        # In code, what is not in quotes is an expression, such as os.environ["API_KEY"].
        found = _QUOTED.match(line, key.end()) or (
            None if is_code else _BARE.match(line, key.end())
        )
        if found:
            kept += [line[start : found.start("value")], _MASK]
            start = found.end("value")
    return "".join(kept) + line[start:]
