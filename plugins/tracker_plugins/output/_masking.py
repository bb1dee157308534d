"""Masks secrets in printed text: by the name before them, by their shape and by their value."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from tracker._shared.config import MASK, SECRET_KEYS, is_secret, mask_command
from tracker.plugin import flatten, mask_text

# Matches `key=`, `key: `, `"key": ` and `--key `.
_KEY = re.compile(
    r"""(?<![\w.-])(?:(?P<key>[\w.-]{1,80}+)["']?[ \t]{0,40}+[:=]|(?P<flag>--[\w-]{1,80}+) )[ \t]*+"""
)
_VALUE = re.compile(r"""'[^'\n]*'|"[^"\n]*"|(?:(?:Bearer|Basic|Token) )?\S+""")
_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|sk-[\w-]{20,}"
    r"|A[KS]IA[0-9A-Z]{16}|xox[abprs]-[\w-]{10,})|(?<=\bBearer )[\w.~+/=-]{8,}"
)
_PRIVATE_KEY = re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)(?s:.*?)(-----END|(?=\n\Z))")
#: A shorter value would also match harmless text.
_SHORTEST_VALUE = 6


class Masker:
    """Owns the names that count as secret, and whether a private key is being printed."""

    def __init__(self) -> None:
        self._keys: tuple[str, ...] = SECRET_KEYS
        self._verdicts: dict[str, bool] = {}
        self._open_key = ""

    def learn(self, config: Mapping[str, Any]) -> None:
        """The keys that the config masks include the run's own ``secret_keys``."""
        masked = (key for key, value in flatten(config).items() if value == MASK)
        self._keys = (*SECRET_KEYS, *(f"={key.rpartition('.')[2]}" for key in masked))
        self._verdicts = {}

    def mask(self, text: str) -> str:
        for value in sorted(self._known_values(), key=len, reverse=True):
            text = text.replace(value, MASK)
        text = _SHAPES.sub(MASK, mask_text(self._without_private_keys(text)))
        kept, start = [], 0
        for key in _KEY.finditer(text):
            secret = key.start() >= start and self._is_secret(key["key"] or key["flag"])
            if secret and (found := _VALUE.match(text, key.end())):
                kept += [text[start : found.start()], MASK]
                start = found.end()
        return "".join(kept) + text[start:]

    def _without_private_keys(self, text: str) -> str:
        text, self._open_key = self._open_key + text, ""
        for found in _PRIVATE_KEY.finditer(text):
            self._open_key = "" if found[2] else found[1]
        return _PRIVATE_KEY.sub(rf"{MASK}\2", text)

    def _is_secret(self, key: str) -> bool:
        if len(self._verdicts) > 10_000:
            self._verdicts = {}
        verdicts = self._verdicts
        if key not in verdicts:
            variable = key.isupper() and key.endswith(("_TOKEN", "_KEY"))
            verdicts[key] = variable or is_secret(key, self._keys)
        return verdicts[key]

    def _known_values(self) -> set[str]:
        values = {value for name, value in os.environ.copy().items() if self._is_secret(name)}
        for word, masked in zip(sys.argv, mask_command(sys.argv, self._keys), strict=False):
            if masked.endswith(MASK):
                values.add(word[len(masked) - len(MASK) :])
        return {value for value in values if len(value) >= _SHORTEST_VALUE}
