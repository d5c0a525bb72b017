"""People join on the page, in Chromium at a phone's size, and train beside Python agents over TLS."""

import re

from tests.support.gateway import OPERATOR
from tests.support.phones import page_fleet
from tests.support.samples import blobs
from tests.support.waiting import until

MB = 1e6


def test_three_browsers_and_two_python_agents_train_one_model(tmp_path, mlp_bundle):
    with page_fleet(tmp_path, mlp_bundle.folder, samples={"c": tmp_path / "c.npz"}) as fleet:
        for seed, name in enumerate(["a", "b", "c", "p", "q", "test"]):
            fleet.data(name, *blobs(200, seed))
        server = {"concurrency": 5, "aggregation_goal": 5}
        fleet.task(local={"steps": 20}, server=server, stop={"max_versions": 3})
        fleet.web.enroll("p", "q")
        coordinator = fleet.serve()
        fleet.agent("p"), fleet.agent("q")
        a, b, c = phones = [fleet.phone(name) for name in "abc"]

        a.act_as("Pixel 7")
        a.visit(fleet.link("a"))
        terms = OPERATOR, "stay in this browser", "can reveal something", "time zone", "only while this page is open"
        stated_mb = float(re.search(r"download of about ([\d.]+)\sMB", a.sees(*terms))[1])
        a.check_screen("terms")
        assert b"api/join" not in fleet.relay.capture()
        a.pick_file(tmp_path / "a.npz")
        a.tap("Start training")
        a.shows("#state", "Training")

        b.visit(fleet.link("b"))  # the two taps may come in either order
        b.tap("Start training")
        b.sees("Waiting for your data")
        b.check_screen("waiting-for-data")
        b.pick_file(tmp_path / "b.npz")

        c.visit(fleet.link("c"))
        c.sees("a sample of data")
        c.check_screen("terms-with-sample")
        c.tap("Start training")

        coordinator.ends()
        assert [phone.taps for phone in phones] == [2, 2, 1]
        assert fleet.outcomes() == {"accepted": 15}
        assert fleet.report()["metrics"]["accuracy"] > 0.9
        for name, phone in zip("abc", phones, strict=True):
            text = phone.sees("Finished", "lit screen is counted")
            assert ("Imputed" in text) == (name != "a"), "only that browser names a model from the catalogue"
            assert [row["runtime"] for row in fleet.sessions(name)] == ["web/wasm"] * 3
            fleet.assert_ledger_matches(phone, name)
            assert not phone.holds_screen()
            assert phone.errors() == []

        # The model stays after a reload, with the coordinator gone.
        c.driver.refresh()
        c.tap("Try it on some examples")
        answers = re.findall(r"It says (\d)\n.*sure · example \d+ is really (\d)", c.shows("#trial", "% sure"))
        assert len(answers) == 5
        assert sum(predicted == label for predicted, label in answers) >= 3
        c.check_screen("finished-with-rows")

        # Each of the three made one first visit. Their models and the sample are too small to matter.
        first_visit_mb = fleet.relay.received_bytes / 3 / MB
        assert 0.8 * first_visit_mb < stated_mb < 1.2 * first_visit_mb
        requests = c.close_and_list_requests(fleet.relay.url)
        assert any(url.endswith(".wasm") for url in requests), "the log must cover the worker too"
        assert {url.split("/")[2] for url in requests} == {fleet.relay.url.split("/")[2]}


def test_the_first_visit_downloads_under_5_mb_and_the_next_none_of_it(tmp_path, mlp_bundle):
    with page_fleet(tmp_path, mlp_bundle.folder) as fleet:
        fleet.data("a", *blobs(100, 0))
        fleet.task(local={"steps": 2000}, server={"concurrency": 1}, stop={"max_versions": 1000})
        fleet.serve()
        phone = fleet.phone("a")
        phone.visit(fleet.link("a"))
        phone.pick_file(tmp_path / "a.npz")
        phone.tap("Start training")
        rounds = until(phone.rounds)
        phone.close()
        first_bytes, connections = fleet.relay.received_bytes, len(fleet.relay.sent)
        sessions = len(fleet.sessions("a"))

        phone = fleet.phone("a")  # the same profile, in a new process
        phone.visit(fleet.relay.url)
        until(lambda: phone.rounds() > rounds + 1)
        phone.stall_in_a_session()  # chunks that a pause leaves on their way would be in no log
        phone.tap("Pause")
        fleet.assert_ledger_matches(phone, "a")
        model_bytes = sum(row["download_bytes"] for row in fleet.sessions("a")[sessions - 1 :])
        next_bytes = fleet.relay.received_bytes - first_bytes - model_bytes
        print(f"first visit: {first_bytes:,} bytes; next visit, besides the model: {next_bytes:,} bytes")
        assert 3 * MB < first_bytes <= 5 * MB
        assert next_bytes < 0.03 * MB
        assert set(re.findall(rb"GET (\S+) HTTP", b"".join(fleet.relay.sent[connections:]))) == {b"/", b"/mqtt"}
