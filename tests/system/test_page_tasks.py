"""The page, in Chromium, under a service with several tasks."""

import pytest

from tests.support.phones import page_fleet
from tests.support.samples import blobs
from tests.support.service import Service
from tests.support.waiting import until


def test_a_browser_trains_one_agreed_run_at_a_time_and_is_then_asked_for_the_next(tmp_path, mlp_bundle):
    with page_fleet(tmp_path, mlp_bundle.folder) as fleet:
        fleet.data("a", *blobs(100, 0))
        service, keys = Service(fleet), {"local": {"steps": 2}, "server": {"concurrency": 1}, "dataset": "rows"}
        service.submit("first", **keys, tags=["lab"], stop={"max_versions": 1}, repeat={"every": "1s", "times": 2})
        service.start()
        phone = fleet.phone("a")
        phone.visit(fleet.link("a", dataset="Rows", tags=["lab"]))
        phone.sees("The task is “first”")
        phone.pick_file(tmp_path / "a.npz")

        # A task of higher priority comes while the person reads. It must not take the place of the one on the screen.
        service.submit("second", **keys, priority=1, stop={"max_versions": 10**6})
        until(
            lambda: "“second”" not in phone.text("main") and "waiting for" in service.task("second")["detail"].lower()
        )
        phone.tap("Start training")
        phone.sees("a new model", "The task is “second”")
        assert service.rows("first", "SELECT outcome FROM sessions WHERE outcome = 'accepted'")
        assert not service.rows("second", "SELECT * FROM sessions")

        service.api.cancel("second")
        phone.driver.refresh()
        phone.sees("its model further", "The task is “first”")
        assert not service.rows("first@2", "SELECT * FROM sessions")
        phone.tap("Start training")
        service.reaches("first", "finished")
        phone.sees("Finished")
        assert phone.errors() == []


@pytest.mark.parametrize("sees_the_pause", [False, True])
def test_a_run_that_is_replaced_by_one_without_noise_needs_a_new_consent(tmp_path, mlp_bundle, sees_the_pause):
    with page_fleet(tmp_path, mlp_bundle.folder) as fleet:
        fleet.data("a", *blobs(100, 0))
        service, keys = Service(fleet), {"local": {"steps": 2}, "stop": {"max_versions": 1}}
        service.submit("one", **keys, privacy={"epsilon": 2, "devices": 2, "min_devices": 2})
        service.start()
        phone = fleet.phone("a")
        phone.visit(fleet.link("a"))
        phone.sees("The task is “one”")
        phone.pick_file(tmp_path / "a.npz")
        phone.tap("Start training")
        until(lambda: service.rows("one", "SELECT * FROM sessions WHERE NOT imputed"))
        service.api.pause("one")
        if sees_the_pause:  # its last answer is then recent, but lacks the run
            phone.run("dispatchEvent(new Event('hashchange'))")  # which spares the wait for its next request
            phone.sees("No task is running")
        service.submit("one", replace=True, **keys, server={"concurrency": 1})
        phone.sees("Start training")
        assert not service.rows("one", "SELECT * FROM sessions WHERE outcome = 'accepted'")
        phone.tap("Start training")
        service.reaches("one", "finished")
        assert phone.errors() == []
