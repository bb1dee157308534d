import sqlite3
from contextlib import closing

import tracker
from tracker.testing import check_sink


def test_the_sink_keeps_the_contract(tmp_path):
    path = tmp_path / "shared.db"

    def read(run_dir):
        query = "SELECT name, step, value FROM metrics WHERE run = ? ORDER BY name, step"
        with closing(sqlite3.connect(path)) as database:
            return database.execute(query, [tracker.load(run_dir).id]).fetchall()

    check_sink({"sqlite": {"path": path}}, read)
