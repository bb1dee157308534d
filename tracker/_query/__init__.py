"""SQL over runs. DuckDB answers, from tables that are views of the summaries and the logs."""

import os
from typing import TYPE_CHECKING

from tracker._query.database import answer
from tracker._shared.text import warn
from tracker._view.discover import default_folder, require_summaries
from tracker._view.fields import readable_rows

if TYPE_CHECKING:
    import pandas as pd


def sql(query: str, *runs: str | os.PathLike[str]) -> "pd.DataFrame":
    """Answers a query about the runs at or under folders or URLs, by default ``./runs``.

    The tables are ``runs``, ``params``, ``metrics`` and ``events``. A run that cannot be read is
    named and left out.
    """
    rows = readable_rows(require_summaries(runs or [default_folder()]), warn)
    with answer(query, rows, warn) as result:
        return result.df()
