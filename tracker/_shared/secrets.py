"""The one masker. It finds a secret by its name or its form, and from then on knows its value.

What it has learnt belongs to the process, because a traceback or a printed line may show the
secret of any run in it.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from urllib.parse import quote, quote_plus, unquote

from tracker._shared.text import encodable

MASK = "***"
SECRET_KEYS = (
    *("password", "passwords", "passwd", "passphrase", "secret", "secrets", "authorization"),
    *("credential", "credentials", "creds", "webhook", "api_key", "api_keys", "apikey"),
    *("access_key", "private_key", "api_token", "access_token", "auth_token", "bearer_token"),
    *("refresh_token", "session_token", "hf_token", "hub_token", "github_token", "tracking_token"),
    *("=token", "=pwd", "=pw", "=bearer", "=cookie"),
)
#: A name that ends so may be a secret's (``wandb_key``) or a setting's (``sort_key``). The word
#: before it decides if that is in one of the next two sets, and otherwise the value does.
_AMBIGUOUS = {"key", "token", "pass", "pwd", "pw", "auth", "pat"}
_SERVICES = {
    *("wandb", "comet", "neptune", "mlflow", "clearml", "openai", "anthropic", "gemini", "kaggle"),
    *("huggingface", "hf", "aws", "gcp", "azure", "account", "gitlab", "gh", "slack", "bot", "db"),
    *("smtp", "proxy", "ssh", "auth", "basic", "user", "admin", "client", "license", "encryption"),
}
_SETTINGS = {
    *("bos", "eos", "pad", "unk", "sep", "cls", "mask", "start", "end", "stop", "special", "image"),
    *("sort", "label", "text", "input", "output", "target", "metric", "monitor", "cache", "public"),
}
_NO_SECRET = re.compile(r"(?i:true|false|none|null|yes|no)|VALUE|\W*|\d{1,5}|\d+\.\d+|\$[{(\w].*")
_RANDOM = re.compile(r"(?=.*[a-zA-Z])(?=.*\d|.*[a-z][A-Z])[^\s<\[/.]\S{15,}")

#: These show a secret whatever its name. An S3 secret may have a slash in it.
_FORMS = [
    (hint, re.compile(pattern))
    for hint, pattern in [
        ("://", r"://([^/\s]{1,2048})@"),
        ("s3://", r"s3://([^/\s:]{1,128}:[^\s@]{1,2048})@"),
        ("@", r"(?<![^\s='\"])([\w.-]{1,128}+:[^\s/]{1,256})@(?!sha\d+:)[\w-]++[.:]\w"),
        ("://", r"(?i)[?&;][\w-]{0,40}(?:pwd|token|key|sig|signature)=([^&;\s'\"]+)"),
        ("://", r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)"),
        ("Bearer ", r"\bBearer ([\w.~+/=-]{8,})"),
        ("_", r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,})"),
        ("-", r"(?<![\w/-])((?:sk|glpat|xox[abprs])-[\w-]{20,})"),
        ("IA", r"\b(A[KS]IA[0-9A-Z]{16})"),
        ("PRIVATE", r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(.*?)(?:-----END|\Z)"),
    ]
]
#: This matches ``key=``, ``"key": ``, ``env["KEY"] = ``, ``key: str = `` and ``--key ``.
_NAME = re.compile(
    r"""(?<![\w.])(?:(?P<key>\w[\w.-]{0,80}+)\\?["']?\]?[ \t]{0,40}+"""
    r"""(?::[ ]?[\w |\[\]]{1,40}+(?<=[ ])=(?=[ ]*+["'])|:(?!:)|=(?!=))"""
    r"""|--(?P<flag>\w[\w.-]{0,80}+)[ \t](?![ \t]*+--))[ \t]*+"""
)
_QUOTED = re.compile(r"""[bfr]?(\\?(?:"{3}|'{3}|["']))(?P<value>(?:(?!\1)(?:\\.|.))*+)""")
_BARE = re.compile(
    r"(?P<value>\[[^\]\n]{0,2000}\]|\{[^}\n]{0,2000}\}|(?:(?:Bearer|Basic|Token) )?"
    r"""(?:(?![,;&][\w.-]{1,80}[=:]|[,;)}\]"']{1,9}(?!\S))\S)++)"""
)
_GLIMPSE = 64
_SHORTEST = 4
#: A shorter value is masked only as a whole word, and a shorter word stays in a config.
_DISTINCTIVE = 8


@lru_cache(4096)
def _words(key: str) -> str:
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", key)
    return "_" + re.sub(r"[\W_]+", "_", spaced.lower()).strip("_") + "_"


@lru_cache(4096)
def _verdict(key: str, secret_keys: tuple[str, ...]) -> bool | None:
    """Returns whether the name is a secret's, or None if only its value can tell."""
    words, last = _words(key), _words(key.rpartition(".")[2])
    if any(_words(s) == last if s.startswith("=") else _words(s) in words for s in secret_keys):
        return True
    *_, before, final = ["", *words.strip("_").split("_")]
    if not secret_keys or final not in _AMBIGUOUS or before in _SETTINGS:
        return False
    is_variable = key.isupper() and bool(before) and "." not in key
    return before in _SERVICES or is_variable or None


def is_secret(key: str, secret_keys: Iterable[str] = SECRET_KEYS) -> bool:
    """Whether one of ``secret_keys`` is among the key's words; ``=word`` must be the whole key."""
    return bool(_verdict(key, tuple(secret_keys)))


def holds_secret(key: str, value: object, secret_keys: Iterable[str]) -> bool:
    """Whether this value is a secret under this name."""
    verdict = _verdict(key, tuple(secret_keys))
    if verdict is None and isinstance(value, str):
        is_login = _words(key).endswith("_auth_") and ":" in value
        return is_login or bool(_RANDOM.fullmatch(value[:_GLIMPSE]))
    return bool(verdict)


def _find(text: str, secret_keys: tuple[str, ...], code: bool) -> Iterator[tuple[int, int]]:
    """Yields the spans that a name or a form shows to be secret. They may overlap."""
    for hint, form in _FORMS:
        if hint in text:
            yield from (found.span(1) for found in form.finditer(text))
    end = 0
    for name in _NAME.finditer(text):
        key = name["key"] or name["flag"]
        if name.start() < end or _verdict(key, secret_keys) is False:
            continue
        if text[name.start() - 1 : name.start()] == "/" and name[0].rstrip().endswith(":"):
            continue  # it is a path, as in a list of folders or before an error
        # Its beginning is enough to judge a value by, and keeps the search linear.
        glimpse = _value_at(text, name.end(), name.end() + _GLIMPSE, code)
        value = glimpse["value"] if glimpse else ""
        is_one = not _NO_SECRET.fullmatch(value) and holds_secret(key, value, secret_keys)
        if is_one and (found := _value_at(text, name.end(), len(text), code)):
            yield found.span("value")
            end = found.end()


def _value_at(text: str, start: int, end: int, code: bool) -> re.Match[str] | None:
    return _QUOTED.match(text, start, end) or (None if code else _BARE.match(text, start, end))


class _Known:
    """Owns the names and the values that this process knows to be secret.

    Each is replaced as a whole, so that a thread can mask while another learns.
    """

    def __init__(self) -> None:
        self.keys: tuple[str, ...] = SECRET_KEYS
        self.values: tuple[str, ...] = ()
        self._seen: object = None

    def look_around(self) -> None:
        """Learns from the environment and the flags, if they have changed."""
        variables = getattr(os.environ, "_data", os.environ)  # this spares decoding them all
        if self._seen == (variables, sys.argv, self.keys):
            return
        seen = (dict(variables), list(sys.argv), self.keys)
        for name, value in os.environ.copy().items():
            (learn if holds_secret(name, value, self.keys) else learn_from)(value)
        _mask_words(sys.argv)
        self._seen = seen


_known = _Known()


def learn_keys(secret_keys: Iterable[str]) -> None:
    """Has these names count as secret in all text."""
    _known.keys = tuple(dict.fromkeys([*_known.keys, *secret_keys]))


def learn(secret: str) -> None:
    """Has a value masked in all text, also where it is escaped or only its password is shown."""
    if secret in _known.values or (secret.startswith("/") and os.path.exists(secret)):
        return  # the name of a file of credentials is no secret
    parts = {secret, unquote(secret), *(line for line in secret.splitlines() if len(line) > 15)}
    if login := re.fullmatch(r"(?:[\w.@-]*:(?!//)|(?:Bearer|Basic|Token) )(.+)", secret):
        parts |= {login[1], unquote(login[1])}
    parts = {encodable(part.strip()) for part in parts}
    forms = {
        form
        for part in parts
        if len(part) >= _SHORTEST and MASK not in part and not _NO_SECRET.fullmatch(part)
        for form in (part, repr(part)[1:-1], json.dumps(part)[1:-1], quote(part), quote_plus(part))
    }
    _known.values += tuple(forms.difference(_known.values))
    if secret.startswith("{"):
        learn_from(secret)


def learn_from(text: str, *, code: bool = False) -> None:
    """Learns the secrets that a setting's text holds, such as the password in a URL."""
    for start, end in _find(text, _known.keys, code):
        found = text[start:end]
        is_user = text[end : end + 1] == "@" and ":" not in found and not _RANDOM.fullmatch(found)
        if found != text and not is_user:
            learn(found)


def _mask(text: str, secret_keys: tuple[str, ...], values: Iterable[str], code: bool) -> str:
    spans = list(_find(text, secret_keys, code))
    for value in values:
        if value in text:
            edge = r"(?<![^\W_]){}(?![^\W_])" if len(value) < _DISTINCTIVE else "{}"
            spans += (found.span() for found in re.finditer(edge.format(re.escape(value)), text))
    kept, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            kept += [text[done:start], MASK]
        # The lines of a private key stay lines, so that a diff keeps its shape.
        kept += ["\n"] * text.count("\n", max(start, done), end)
        done = max(done, end)
    return "".join(kept) + text[done:]


def mask_text(text: str, *, code: bool = False) -> str:
    """Masks the secrets of the config, the flags and the environment, and what looks like one.

    In ``code``, what follows a secret's name is an expression unless it is in quotes.
    """
    _known.look_around()
    return _mask(text, _known.keys, _known.values, code)


def mask_known(text: str) -> str:
    """Masks only values that are known and distinctive, so that ordinary text is never touched."""
    for value in _known.values:
        text = (
            text.replace(value, MASK)
            if len(value) >= _DISTINCTIVE and not value.isalpha()
            else text
        )
    return text


def mask_setting(text: str, secret_keys: Sequence[str], *, code: bool) -> str:
    """Masks a config's value. A password that is a plain word may be a setting too, and stays."""
    _known.look_around()
    values = (v for v in _known.values if not v.isalpha() or len(v) >= 2 * _DISTINCTIVE)
    return _mask(text, tuple(secret_keys), values, code)


def _mask_words(command: Sequence[str]) -> list[tuple[str, bool]]:
    """Learns a command's secrets, and masks those that are a whole argument or a flag's value.

    With each word comes whether it is a Python program, as after ``-c``.
    """
    words = []
    for previous, word in zip(["", *command], command, strict=False):
        key, _, value = word.partition("=")
        is_flag = re.fullmatch(r"-[\w.-]+|[A-Z][A-Z_.]+", previous) and not word.startswith("--")
        code = previous == "-c" and "import " in word
        # `-p` names a port, a project or a path as often as a password, so its value decides.
        name = "pass" if previous == "-p" and not {"/", "."} & set(word) else previous
        if is_flag and holds_secret(name, word, _known.keys):
            learn(word)
            word = MASK
        elif value and re.fullmatch(r"\S+", key) and holds_secret(key, value, _known.keys):
            learn(value)
            word = f"{key}={MASK}"
        else:
            learn_from(word, code=code)
        words.append((word, code))
    return words


def mask_command(command: Sequence[str], secret_keys: Sequence[str]) -> list[str]:
    learn_keys(secret_keys)
    return [mask_text(encodable(word), code=code) for word, code in _mask_words(command)]


def differ_only_in_secrets(one: str, other: str) -> bool:
    """Whether one text is the other with more of it masked."""
    for masked, plain in ((one, other), (other, one)):
        if MASK in masked:
            first, *middle, last = map(re.escape, masked.split(MASK))
            if re.fullmatch(f"(?s){first}{''.join(f'(?>.+?{m})' for m in middle)}.+{last}", plain):
                return True
    return False
