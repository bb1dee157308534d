"""Builds the page as one HTML document, with a security policy that lets only its own code run."""

import base64
import hashlib
import html
from importlib.resources import files
from string import Template

from tracker._report.plain import line, to_json

_UPLOT = "uplot-1.6.32"
_STYLES = (f"{_UPLOT}/uPlot.min.css", "style.css")
#: Each script may use the top-level names of those before it.
_SCRIPTS = (
    f"{_UPLOT}/uPlot.iife.min.js",
    "dom.js",
    "source.js",
    "series.js",
    "marks.js",
    "chart.js",
    "table.js",
    "curves.js",
    "clients.js",
    "panels.js",
    "main.js",
)


def document(title: str, data: object = None) -> bytes:
    """With ``data`` embedded, the page may make no request. Without it, only to its own server."""
    styles, scripts = [_read(name) for name in _STYLES], [_read(name) for name in _SCRIPTS]
    scripts[0] = f"/*\n{_read(f'{_UPLOT}/LICENSE')}*/\n{scripts[0]}"
    policy = [
        "default-src 'none'",
        f"script-src {_hashes(scripts)}",
        f"style-src {_hashes(styles)}",
        "img-src data:" if data else "img-src data: 'self'; connect-src 'self'",
        "base-uri 'none'",
        "form-action 'none'",
        "require-trusted-types-for 'script'",
    ]
    page = Template(_read("index.html")).substitute(
        title=html.escape(line(title)),
        policy="; ".join(policy),
        styles="".join(f"<style>{text}</style>" for text in styles),
        scripts="".join(f"<script>{text}</script>" for text in scripts),
        # With no "<" in it, no text can end the element or open a comment.
        data=to_json(data).decode().replace("<", "\\u003c"),
    )
    return page.encode()


def _read(name: str) -> str:
    return (files(__package__) / "page" / name).read_text(encoding="utf-8")


def _hashes(texts: list[str]) -> str:
    digests = (hashlib.sha256(text.encode()).digest() for text in texts)
    return " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
