"""What the browser library keeps through a reload, a lost network, and full or damaged storage."""

import numpy as np
import pytest

from fedwatt_wire.messages import CHUNK_BYTES
from tests.support.tab import PageError, Tab
from tests.support.waiting import until
from tests.support.web import Site
from tests.support.web_world import Y


def use_large_model(world, exported):
    """Train a model whose weights take over 50 chunks, and return their size."""
    bundle = exported("fashion_cnn")
    world.fleet.bundle, rng = bundle.folder, np.random.default_rng(0)
    world.fleet.data("phone", rng.integers(256, size=(32, 1, 28, 28), dtype=np.uint8), rng.integers(10, size=32))
    return bundle.manifest.files["weights.bin"].size_bytes


def chunks_in(tab):
    return [key for key in tab.stored_keys() if key.startswith("chunk/")]


def test_transfers_go_on_after_a_lost_network_and_a_reload(world, exported):
    tab, network, size_bytes = world.tab, world.network, use_large_model(world, exported)
    coordinator = world.serve(1, local={"steps": 1})
    network.fail_after("down", size_bytes // 3)
    tab.start()
    assert 0.2 < tab.reaches(cause="offline", phase="download")["progress"] < 0.4

    # The same session goes on when the network is back. After a reload another does, with the chunks that had come.
    network.fail_after("down", size_bytes // 3)
    network.is_down = False
    tab.run("agent.retry()")
    until(lambda: network.is_down)
    assert 0.5 < tab.reaches(cause="offline", phase="download")["progress"] < 0.75
    assert chunks_in(tab)
    tab.reload()
    network.fail_after("up", size_bytes // 2)
    network.is_down = False
    tab.start()
    tab.reaches(cause="offline", phase="upload")
    assert network.passed_bytes["down"] < 1.2 * size_bytes

    # A finished delta outlives a reload. The data is gone, so it cannot have been computed again.
    assert "delta" in tab.stored_keys()
    tab.reload()
    network.is_down = False
    sent_bytes = network.passed_bytes["up"]
    tab.start(url="/data/nothing.npz", approved="later")
    until(lambda: "idle: waiting for its owner" in str(world.fleet.rows("SELECT state FROM devices")))
    assert "approved" in tab.status["reason"]
    assert network.passed_bytes["up"] - sent_bytes < CHUNK_BYTES
    tab.run("tab.answers[0](true)")
    coordinator.ends()
    first, second = world.fleet.sessions("phone")
    assert first["device_outcome"] in ("dropped", "died")
    assert (second["outcome"], second["device_outcome"], second["steps"]) == ("accepted", "completed", 1)
    assert second["download_bytes"] < size_bytes / 2
    assert network.passed_bytes["up"] < 1.2 * size_bytes
    world.assert_totals_are_the_ledgers(tab)

    tab.stop()
    tab.reload()
    network.fail()
    tab.create(url="/data/phone.npz")
    tab.run("await agent.load()")
    world.assert_totals_are_the_ledgers(tab)
    assert (tab.status["model"], len(tab.predict())) == ("final", 32)
    assert "delta" not in tab.stored_keys()
    assert len(chunks_in(tab)) < 2.2 * size_bytes / CHUNK_BYTES  # the bundle with its weights, and the final weights

    # A pause does not disturb a prediction that is reading its model.
    tab.start()
    tab.reaches(state="finished")
    pausing = "const rows = agent.predict(await tab.examples()); agent.stop(); return (await rows).length"
    assert tab.run(pausing) == 32

    tab.run("await agent.erase()")
    assert (tab.status["model"], tab.status["energy_j"]) == (None, 0)
    assert tab.databases() == ["fedwatt"]
    assert tab.run("return library.joined()") == [world.identity]


def test_full_storage_ends_the_session_and_loses_no_chunk(world, exported):
    size_bytes, send = use_large_model(world, exported), world.tab.browser.driver.execute_cdp_cmd
    coordinator = world.serve(1, local={"steps": 1}, stop={"max_versions": 1, "deliver": False})
    with Site(data=world.fleet.folder) as site:  # a new origin, as Chromium remembers for 30 s that one has room
        origin = {"origin": site.url.rstrip("/")}
        send("Storage.overrideQuotaForOrigin", origin | {"quotaSize": size_bytes // 2})
        tab = Tab(world.tab.browser, site)
        tab.start(identity=world.identity, url="/data/phone.npz")
        assert "storage is full" in tab.reaches(state="blocked", cause="storage")["reason"]
        [full] = world.logged(1)
        assert (full["outcome"], full["detail"]) == ("dropped", "its storage is full")

        send("Storage.overrideQuotaForOrigin", origin)
        tab.run("agent.retry()")
        coordinator.ends()
    assert world.fleet.sessions("phone")[1]["download_bytes"] < size_bytes * 0.7
    world.assert_totals_are_the_ledgers(tab)


def test_residuals_and_local_tensors_outlive_a_reload_and_damaged_files(world):
    tab, fleet = world.tab, world.fleet
    # It notes what each session is given and leaves, in storage that a reload keeps.
    spy = """
        const {Engine} = await import("/web/src/engine.js"), {refOf} = await import("/web/src/protocol/blobs.js");
        const hashes = (of) => Promise.all([of.residual, of.local].map(async (is) => is && (await refOf(is)).sha256));
        const {run} = Engine.prototype;
        Engine.prototype.run = async function (request, ...rest) {
          const result = await run.call(this, request, ...rest);
          sessionStorage[request.assign.version] = JSON.stringify([await hashes(request), await hashes(result)]);
          return result;
        };"""
    keys = {"compression": {"upload": "int8", "download": "fp16"}, "personal": {"local": "4"}}
    keys["local"] = {"steps": 20, "lr": 0.1}
    tab.run(spy)
    tab.start()
    world.serve(1, **keys, stop={"max_versions": 1, "deliver": False}).ends()
    assert (tab.status["model"], len(tab.predict())) == ("latest", len(Y))
    tab.reload()
    tab.run(spy)
    tab.with_store("for (const key of await store.keys('chunk/')) await store.put(key, (await store.get(key)).fill(1))")
    tab.create()
    tab.run("await agent.load()")
    with pytest.raises(PageError, match="lost some of the model"):
        tab.predict()
    assert tab.status["model"] is None
    tab.run("await agent.start()")
    world.serve(3, **keys).ends()

    (nothing, first), (given, second), (given_next, _) = (
        tab.run("return JSON.parse(sessionStorage[value])", version) for version in range(3)
    )
    assert nothing == [None, None]
    assert given[1] == first[1] != second[1]  # a resumed run starts its error feedback afresh
    assert given_next == second
    assert None not in second
    assert len([key for key in tab.stored_keys() if key.startswith("residual/")]) == 2
    assert tab.reaches(state="finished")["model_run"] == fleet.report()["run"]
    assert np.mean([row["predicted"] for row in tab.predict()] == Y) > 0.9


def test_a_store_goes_on_when_the_browser_has_closed_it(shared_browser):
    with Site() as site:
        tab = Tab(shared_browser, site)
        tab.run("""
            const {Store} = await import("/web/src/device/store.js");
            await (globalThis.store = new Store("test")).put("old", 1);""")
        origin = {"origin": site.url.rstrip("/"), "storageTypes": "indexeddb"}
        shared_browser.driver.execute_cdp_cmd("Storage.clearDataForOrigin", origin)
        until(lambda: not tab.databases())
        assert tab.run("return [await store.put('new', 2), store.isFull, await store.keys('')]") == [
            True,
            False,
            ["new"],
        ]
