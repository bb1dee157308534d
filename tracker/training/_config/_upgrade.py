"""Works out what a ``tracker train`` run of an earlier release did not record."""

from pathlib import Path

import tracker
from tracker._shared.urls import location_of
from tracker.errors import LogError
from tracker.events import Config


def seed_of_earlier_split(folder: Path) -> int | None:
    """Earlier releases built the user's data under ``recipe.seed``. Such a run keeps its split."""
    try:
        record = tracker.load(location_of(folder))
    except LogError:
        return None
    if "contents" in record.config.get("data_found", "contents"):
        return None
    first = next(event for event in record.events() if isinstance(event, Config))
    return int(first.values.get("recipe", {}).get("seed", 0))
