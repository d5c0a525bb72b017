"""What `fedwatt status`, `fedwatt tasks` and the dashboard say of a service's run."""

import re
import time
from dataclasses import replace

import pytest

from fedwatt_coordinator.daemon.listing import listing
from fedwatt_coordinator.report.projection import status
from fedwatt_coordinator.store.heartbeat import Activity
from fedwatt_wire.schema import to_json
from tests.support.upkeep import opened, train


def test_an_unfinished_run_is_described_by_the_state_of_its_task(folder, add_task):
    add_task("a")
    train(folder, "a", 1)
    for keys, words in [
        ({"state": "queued"}, "Interrupted .* by itself"),
        ({"state": "failed", "detail": "no such column"}, r"Failed no such column\. .*`fedwatt resume a`"),
        ({"state": "paused"}, "Paused .*`fedwatt resume a`"),
        ({"state": "cancelled"}, "Cancelled "),
        ({"state": "failed", "number": 2}, r"Interrupted .* stop rule\. $"),  # a later run has failed
    ]:
        folder.queue.change("a", lambda entry, keys=keys: replace(entry, **keys))
        assert re.match(words, "{title} {cause} {remedy}".format(**status(folder.run_path("a"))["condition"]))


@pytest.mark.parametrize(
    ("keys", "words"),
    [({}, ""), ({"dataset": "photos", "tags": "lab"}, " with the dataset photos and the tag lab")],
)
def test_a_task_without_devices_says_which_it_waits_for(folder, add_task, keys, words):
    add_task("a", **keys)
    folder.queue.change("a", lambda entry: entry.started(time.time()))
    with folder.lock(), opened(folder, "a") as run:
        run.db.set_heartbeat(time.time() + 1, to_json(Activity("idle", time.time())))
        run.db.commit()
        assert listing(folder)[0].detail == f"Waiting for devices. No device{words} has checked in."
