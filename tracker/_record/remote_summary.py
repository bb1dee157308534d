"""The summary that an ended attempt leaves at its URL, so that a listing fetches no log."""

from contextlib import suppress
from pathlib import Path

from tracker._record.summary import VERSION, WITHOUT_PLACE, Summary, summarise
from tracker._remote import layout
from tracker._remote.layout import Claim
from tracker._remote.store import Store, in_parallel, open_store
from tracker._remote.views import fetch_view, no_run, runs_at
from tracker._shared.urls import Url
from tracker.events import Model


class _Stored(Model):
    version: int
    #: The summary holds for this attempt, while its log has this size.
    token: str
    size: int
    summary: Summary


def _key(claim: Claim) -> str:
    return f"summary/{claim.attempt:04d}.json"


def send_summary(store: Store, run_dir: Path, claim: Claim, size: int) -> None:
    """Call it once ``size`` bytes, the whole log, are sent. Without it, readers use the log."""
    with suppress(Exception):
        summary = summarise(run_dir)
        if summary.status not in (None, "running") and not summary.problems:
            stored = _Stored(version=VERSION, token=claim.token, size=size, summary=summary)
            store.write(_key(claim), stored.model_dump_json(exclude=WITHOUT_PLACE).encode())


def summaries_at(url: Url) -> list[Summary]:
    """Summarises the runs at or under the URL. Their ``dir`` is empty until they are fetched."""
    if not (found := [each for each in in_parallel(_summary_at, runs_at(url)) if each]):
        raise no_run(url)
    return sorted(found, key=lambda summary: summary.dir)


def _summary_at(url: Url) -> Summary | None:
    store, folder = open_store(url), url.folder("fetched")
    claim = layout.current_claim(store)
    if claim and (data := store.read(_key(claim))):
        size = layout.length(layout.segments(store).get(claim.attempt, []))
        with suppress(ValueError):
            stored = _Stored.model_validate_json(data)
            if (stored.version, stored.token, stored.size) == (VERSION, claim.token, size):
                return stored.summary.place(folder)
    return summarise(folder) if fetch_view(url) else None
