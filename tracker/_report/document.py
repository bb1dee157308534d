"""Builds the page as one HTML document, with a security policy that lets only its own code run."""

import base64
import hashlib
import html
from importlib.resources import files
from posixpath import dirname
from string import Template

from tracker._report.plain import line, to_json

#: Each library's folder holds its licence too.
_LIBRARIES = ("uplot-1.6.32/uPlot.iife.min.js", "d3-7.9.2/d3.min.js")
_STYLES = ("uplot-1.6.32/uPlot.min.css", "style.css")
#: Each script may use the top-level names of those before it.
_SCRIPTS = (
    *("dom.js", "format.js", "colors.js", "view.js", "source.js", "series.js", "lines.js"),
    *("fields.js", "filter.js", "selection.js", "table.js", "runs.js"),
    *("tooltip.js", "drawing.js", "figure.js", "scales.js", "marks.js", "spikes.js", "gestures.js"),
    *("chart.js", "grid.js", "linecharts.js", "curves.js", "system.js", "clients.js"),
    *("heatdata.js", "heatmaps.js", "tables.js", "media.js", "output.js", "artifacts.js"),
    *("importance.js", "parallel.js", "failures.js", "sweep.js", "config.js"),
    *("story.js", "ranks.js", "step.js", "controls.js", "main.js"),
)


def document(title: str, data: object = None, view: str = "") -> bytes:
    """With ``data`` embedded, the page may make no request. Without it, only to its own server.

    The page opens at ``view`` unless its address has one.
    """
    styles = [_read(name) for name in _STYLES]
    scripts = [f"/*\n{_read(f'{dirname(name)}/LICENSE')}*/\n{_read(name)}" for name in _LIBRARIES]
    scripts += map(_read, _SCRIPTS)
    origins = "data:" if data else "data: 'self'"
    policy = [
        "default-src 'none'",
        f"script-src {_hashes(scripts)}",
        f"style-src {_hashes(styles)}",
        f"img-src {origins}",
        f"media-src {origins}",
        *([] if data else ["connect-src 'self'"]),
        "base-uri 'none'",
        "form-action 'none'",
        "require-trusted-types-for 'script'",
    ]
    page = Template(_read("index.html")).substitute(
        title=html.escape(line(title)),
        view=html.escape(view),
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
