"""A run of format 2 or 3 is read as it is, and resumes as format 4. tests/system/test_upgrade.py covers format 1."""

import re
import sqlite3
from contextlib import closing

import pytest

from fedwatt_coordinator.dashboard.view import Watcher
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.task.server import Server
from fedwatt_coordinator.task.settings import Task
from tests.support.fleet import rows_of
from tests.support.runs import add_version

BACK_TO_FORMAT_4 = "ALTER TABLE sessions DROP COLUMN screen_s; PRAGMA user_version = 4;"
BACK_TO_FORMAT_3 = BACK_TO_FORMAT_4 + "ALTER TABLE run DROP COLUMN privacy; PRAGMA user_version = 3;"
BACK_TO_FORMAT_2 = f"""{BACK_TO_FORMAT_3}
    DROP TABLE presence; DROP TABLE heartbeat; ALTER TABLE run DROP COLUMN revision;
    ALTER TABLE sessions DROP COLUMN zone; ALTER TABLE sessions DROP COLUMN intensity_source; PRAGMA user_version = 2;
"""
LAYOUT = """
    SELECT tables.name AS of, columns.name, columns.type, "notnull", dflt_value
    FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns WHERE tables.type = 'table' ORDER BY 1, 2
"""


@pytest.mark.parametrize(
    ("old", "script"), [(2, BACK_TO_FORMAT_2), (3, BACK_TO_FORMAT_3), (4, BACK_TO_FORMAT_4)], ids=["2", "3", "4"]
)
def test_an_older_run_opens_whole_and_migrates_to_the_layout_of_a_new_one(tmp_path, mlp_bundle, old, script):
    task = Task(str(mlp_bundle.folder), server=Server(optimizer="adam"))
    with closing(ServedRun(task, tmp_path)) as run:
        add_version(run)
    report, layout = summarise(tmp_path), rows_of(tmp_path, LAYOUT)
    with closing(sqlite3.connect(tmp_path / "run.db")) as db:
        # SQLite cannot drop a last column that has a comment before it, so the comments go first.
        db.create_function("without_comments", 1, lambda sql: sql and re.sub("--.*", "", sql))
        db.executescript("PRAGMA writable_schema = ON; UPDATE sqlite_master SET sql = without_comments(sql)")
    with closing(sqlite3.connect(tmp_path / "run.db")) as db:
        db.executescript(script)

    assert summarise(tmp_path) == report
    assert Watcher(tmp_path).view().summary["sessions"] == report["sessions"]
    assert rows_of(tmp_path, "PRAGMA user_version") == [{"user_version": old}]
    with closing(ServedRun(task, tmp_path)) as run:
        add_version(run)
    assert rows_of(tmp_path, "PRAGMA user_version") == [{"user_version": 5}]
    assert rows_of(tmp_path, LAYOUT) == layout
    assert summarise(tmp_path)["curve"][:-1] == report["curve"]
