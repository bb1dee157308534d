"""What ``tracker ui`` answers: the page, and read-only routes to the runs of one folder."""

import gzip
import re
from collections.abc import Callable

from pydantic import BaseModel, TypeAdapter, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from tracker._report.curves import Window
from tracker._report.document import document
from tracker._report.files import DOWNLOAD
from tracker._report.folder import Folder, NotFound
from tracker._report.parts import JSON
from tracker._report.plain import paragraph, to_json
from tracker.errors import TrackerError, UsageError

_CURVE_SETS = TypeAdapter(list[list[tuple[str, str]]])
_WINDOWS = TypeAdapter(list[Window])
_RANGE = re.compile(r"bytes=([0-9]{1,18})-([0-9]{0,18})")
_STATUSES = {NotFound: 404, UsageError: 400, ValidationError: 400, TrackerError: 422, OSError: 422}


class _SavedPage(BaseModel):
    view: str
    runs: list[str]
    metrics: list[str]
    focus: dict[str, dict[str, list[Window]]]


def application(folder: Folder) -> Starlette:
    """Starlette calls the plain functions on threads, so a slow read holds up no other request."""
    page = document(folder.title)

    def runs(request: Request) -> Response:
        query = request.query_params
        overview = folder.overview(query.getlist("metric"))
        return _json(request, None if overview["version"] == query.get("known") else overview)

    def each_run(read: Callable[[str], object]) -> Callable[[Request], Response]:
        return lambda request: _json(
            request, [_attempt(read, run) for run in request.query_params.getlist("run")]
        )

    def curves(request: Request) -> Response:
        query = request.query_params
        options = _window(query), "whole" in query
        return _json(request, [_attempt(folder.curves, each, *options) for each in _sets(query)])

    def attachment(request: Request) -> Response:
        query = request.query_params
        focus = _WINDOWS.validate_json(query.get("focus", "[]"))
        wanted = query.get("run", ""), query.get("id", ""), focus
        return _content(request, *folder.attachment(*wanted))

    def artifact(request: Request) -> Response:
        """The page's link gives the file its name. Even a browser that opened it would run nothing."""
        query = request.query_params
        headers = {"Content-Disposition": "attachment", "Content-Security-Policy": "sandbox"}
        path = folder.artifact(query.get("run", ""), query.get("id", ""))
        return FileResponse(path, headers=headers, media_type=DOWNLOAD)

    async def report(request: Request) -> Response:
        asked = _SavedPage.model_validate_json(await request.body())
        wanted = asked.view, asked.runs, asked.metrics, asked.focus
        return HTMLResponse(await run_in_threadpool(folder.report, *wanted))

    return Starlette(
        routes=[
            Route("/", lambda _: HTMLResponse(page)),
            Route("/api/runs", runs),
            Route("/api/details", each_run(folder.details)),
            Route("/api/extras", each_run(folder.extras)),
            Route("/api/curves", curves),
            Route("/api/attachment", attachment),
            Route("/api/artifact", artifact),
            Route("/api/report", report, methods=["POST"]),
        ],
        exception_handlers=dict.fromkeys(_STATUSES, _refuse),
    )


def _refuse(request: Request, error: Exception) -> Response:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return PlainTextResponse(paragraph(str(error), 600), status)


def _json(request: Request, value: object) -> Response:
    return _content(request, JSON, to_json(value))


def _content(request: Request, kind: str, body: bytes) -> Response:
    status, headers = 200, {"Content-Type": kind}
    if kind == JSON and "gzip" in request.headers.get("Accept-Encoding", ""):
        body = gzip.compress(body, compresslevel=1)  # for those who watch over SSH
        headers["Content-Encoding"] = "gzip"
    elif kind.startswith(("audio/", "video/")):  # a player needs ranges to seek
        headers["Accept-Ranges"] = "bytes"
        if asked := _RANGE.fullmatch(request.headers.get("Range", "")):
            first, last = int(asked[1]), min(int(asked[2] or len(body)), len(body) - 1)
            if first <= last:
                headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
                status, body = 206, body[first : last + 1]
    return Response(body, status, headers)


def _attempt(read: Callable[..., object], *arguments: object) -> dict[str, object]:
    """A request asks for many things at once, and one that fails must not take the rest with it."""
    try:
        return {"value": read(*arguments)}
    except (NotFound, TrackerError, OSError) as error:
        return {"error": paragraph(str(error), 600)}


def _sets(query: QueryParams) -> list[list[tuple[str, str]]]:
    try:
        return _CURVE_SETS.validate_json(query.get("sets", ""))
    except ValidationError:
        raise UsageError("give sets as JSON lists of pairs, each a run and a curve's id") from None


def _window(query: QueryParams) -> Window | None:
    if "from" not in query and "to" not in query:
        return None
    try:
        return int(query["from"]), int(query["to"])
    except (KeyError, ValueError):
        raise UsageError("give both from and to, as whole steps") from None
