"""The browser library in Chromium, on a site of its own, under a real gateway, broker and coordinator."""

import re
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

from fedwatt_wire.messages import CHUNK_BYTES
from tests.support.browser import Browser, Firefox
from tests.support.fleet import Fleet
from tests.support.gateway import WebFleet, web_fleet
from tests.support.samples import blobs
from tests.support.tab import Network, PageError, Tab
from tests.support.waiting import is_gone, until
from tests.support.web import ROOT, Site

X, Y = blobs(200, 0)
# Headless Chromium is always visible, charging and on an unknown network, so these stand in for its readings.
READINGS = """
const battery = Object.assign(new EventTarget(), {charging: true});
navigator.getBattery = async () => battery;
globalThis.set = (key, value) => {
  const [target, event] = {
    charging: [battery, "chargingchange"],
    type: [navigator.connection, "change"],
    visibilityState: [document, "visibilitychange"],
  }[key];
  Object.defineProperty(target, key, {value, configurable: true});
  target.dispatchEvent(new Event(event));
};"""

# The page misses every message of the kinds in `value`, as if it had been closed just before.
MISSING = """
const {SessionLogic} = await import("/web/src/protocol/session.js"), {handle} = SessionLogic.prototype;
SessionLogic.prototype.handle = function (event, now_s) {
  return value.includes(event.kind) ? [] : handle.call(this, event, now_s);
};"""
# Start the agent, and stop it as soon as its status has the fields in `value`.
STOPPING_AT = """
const isThere = () => Object.entries(value).every(([field, wanted]) => agent.status[field] === wanted);
await agent.start();
await new Promise((resolve) => agent.addEventListener("change", () => isThere() && resolve()));
await agent.stop();"""


@dataclass
class World:
    """One device, "phone", which has joined `web` by `link` and reaches it through `network`."""

    web: WebFleet
    fleet: Fleet
    site: Site
    network: Network
    tab: Tab
    link: str
    identity: dict

    def serve(self, versions, **keys):
        keys = {"local": {"steps": 2}, "server": {"concurrency": 1}, "stop": {"max_versions": versions}} | keys
        self.fleet.task(**keys)
        return self.fleet.serve("--dashboard", "off")

    def logged(self, count):
        """Wait until so many of the device's sessions have its log, and return them."""
        until(lambda: sum(not row["imputed"] for row in self.fleet.sessions("phone")) >= count)
        return self.fleet.sessions("phone")[:count]

    def assert_totals_are_the_ledgers(self, tab):
        until(lambda: not self.fleet.rows("SELECT * FROM sessions WHERE imputed"))
        [totals] = self.fleet.rows("SELECT SUM(energy_j) AS energy_j, SUM(co2e_g) AS co2e_g FROM sessions")
        totals = {figure: pytest.approx(total) for figure, total in totals.items()}
        tab.reaches(**totals, sessions=self.fleet.outcomes()["accepted"], is_imputed=True)


@contextmanager
def world_in(browser, tmp_path, mlp_bundle):
    with (
        web_fleet(tmp_path, is_tls=False) as web,
        closing(Fleet(tmp_path, None, mlp_bundle.folder)) as fleet,
        closing(Network(web.url)) as network,
        Site(data=tmp_path) as site,
    ):
        fleet.data("phone", X, Y)
        origin = {"origin": site.url.rstrip("/"), "storageTypes": "all"}  # an earlier test's site may have had the port
        browser.driver.execute_cdp_cmd("Storage.clearDataForOrigin", origin)
        tab, link = Tab(browser, site), web.link("phone").replace(web.url, network.url)
        identity = tab.run("return library.join(value)", link)
        tab.create(identity=identity, url="/data/phone.npz")
        yield World(web, fleet, site, network, tab, link, identity)
    print(fleet.output)  # shown if the test failed


@pytest.fixture
def world(shared_browser, tmp_path, mlp_bundle):
    with world_in(shared_browser, tmp_path, mlp_bundle) as world:
        yield world


@pytest.fixture
def own_world(browser, tmp_path, mlp_bundle):
    """A world whose browser has its profile in `tmp_path`, and may be killed."""
    with world_in(browser, tmp_path, mlp_bundle) as world:
        yield world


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


def test_each_interruption_ends_its_session_and_reaches_the_ledger(own_world, tmp_path, request):
    world, tab, fleet = own_world, own_world.tab, own_world.fleet
    world.serve(1)
    tab.start(isHeld=True, approved="later")
    until(lambda: tab.run("return tab.answers.length"))
    tab.run("agent.retry(); tab.answers[1](false); tab.answers[0](true)")  # the answer to the last question counts
    assert (tab.status["state"], tab.status["cause"]) == ("blocked", "declined")
    until(lambda: "idle: declined: " in str(fleet.rows("SELECT state FROM devices")))
    assert not fleet.sessions("phone")
    tab.run("tab.approved = true; agent.retry()")

    # The browser is killed in mid-session. Chromium keeps a large value in a file of its own, and those are lost too.
    tab.reaches(phase="compute")
    tab.with_store("await store.put('model/latest', crypto.getRandomValues(new Uint8Array(2 ** 16)), 'strict')")
    processes = psutil.Process(tab.browser.driver.service.process.pid).children(recursive=True)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    until(lambda: all(map(is_gone, processes)))
    files = [path for path in tmp_path.glob("profile/*/IndexedDB/*.blob/**/*") if path.is_file()]
    assert files
    for path in files:
        path.unlink()
    tab = Tab(Browser(tmp_path / "profile"), world.site)
    request.addfinalizer(tab.browser.close)
    tab.run(READINGS)
    [identity] = tab.run("return library.joined()")
    tab.start(identity=identity, url="/data/phone.npz", isHeld=True, require=["charging", "unmetered"])
    tab.run("agent.holdsScreen = true")

    tab.reaches(phase="compute")
    tab.run("set('visibilityState', 'hidden')")
    tab.reaches(state="blocked", cause="hidden")
    _, hidden = world.logged(2)
    assert (hidden["outcome"], hidden["detail"]) == ("dropped", "its page is hidden")
    assert hidden["screen_s"] >= hidden["compute_s"] > 0
    tab.run("set('charging', false); set('type', 'cellular'); set('visibilityState', 'visible')")
    tab.reaches(cause="battery")
    tab.run("set('charging', true)")
    tab.reaches(cause="metered")
    until(lambda: fleet.rows("SELECT state FROM devices") == [{"state": "idle: on a metered network"}])
    tab.run("agent.require = []; tab.release()")

    tab.reaches(state="finished")
    assert [row["device_outcome"] for row in world.logged(3)] == ["died", "dropped", "completed"]
    world.assert_totals_are_the_ledgers(tab)


@pytest.mark.parametrize("then", ["stop", "reload and stop", "reload and settle", "lease ends", "coordinator restarts"])
def test_a_session_that_no_page_began_costs_nothing_and_is_not_left_open(world, then):
    tab, fleet = world.tab, world.fleet
    coordinator = world.serve(1, server={"concurrency": 1, "session_timeout_s": 1 if then == "lease ends" else 600})
    tab.run(MISSING, ["assign"])
    tab.start()
    until(lambda: fleet.sessions("phone"))
    if then != "stop":
        tab.stored_keys()  # waits for the writes that have begun
        tab.reload()
        if then == "lease ends":
            until(lambda: "timed_out" in fleet.outcomes())
        elif then == "coordinator restarts":
            coordinator.kill()
            coordinator.wait()
            world.serve(1)
        tab.create()
        tab.run(MISSING, ["assign"])
        if then == "reload and settle":
            tab.run("await agent.settle()")
        else:
            tab.run(STOPPING_AT, {"state": "waiting", "reason": "Waiting for this device's turn."})
    tab.stop()
    query = "SELECT DISTINCT imputed, outcome = 'running' AS is_open, energy_j, co2e_g FROM sessions"
    until(lambda: fleet.rows(query) == [{"imputed": 0, "is_open": 0, "energy_j": 0, "co2e_g": 0}], 20)


def test_settling_delivers_the_last_pages_log_and_takes_no_work(world):
    tab = world.tab
    world.serve(1)
    tab.run(MISSING, ["receipt"])
    tab.start(isHeld=True)
    tab.reaches(phase="compute")
    tab.reload()
    tab.create()
    tab.run("await agent.settle()")
    world.logged(1)
    [row] = world.fleet.sessions("phone")
    tab.reaches(state="stopped", energy_j=pytest.approx(row["energy_j"]))
    assert row["energy_j"] > 0
    attempts = world.network.attempts
    tab.run("await agent.settle()")
    assert world.network.attempts == attempts


@pytest.mark.parametrize("lost", ["release", "write"])
def test_a_round_counts_when_the_page_is_reloaded_just_as_it_ends(world, lost):
    tab, fleet = world.tab, world.fleet
    coordinator = world.serve(2)
    # The second session is held back, so that it is open when the next page goes on with the first one's upload.
    script = """
        const {SessionLogic} = await import("/web/src/protocol/session.js"), {handle} = SessionLogic.prototype;
        SessionLogic.prototype.handle = function (event, now_s) {
          const isMissed = event.kind === value || (event.kind === "assign" && event.body.version > 0);
          return isMissed ? [] : handle.call(this, event, now_s);
        };
        const {Store} = await import("/web/src/device/store.js"), {put, delete: remove} = Store.prototype;
        const unlessLost = (write) => function (key, stored, ...rest) {
          tab.isLost ||= key === "journal" && stored.totals.sessions > 0;
          return tab.isLost ? new Promise(() => {}) : write.call(this, key, stored, ...rest);
        };
        Object.assign(Store.prototype, {put: unlessLost(put), delete: unlessLost(remove)});"""
    tab.run(script, lost)
    tab.start()
    until(lambda: len(fleet.sessions("phone")) == 2 and (lost == "release" or tab.status["sessions"]))
    assert fleet.sessions("phone")[0]["imputed"], "the ledger must not have a round that the journal lacks"
    assert "delta" in tab.stored_keys()
    tab.reload()
    tab.start()
    coordinator.ends()
    assert [row["device_outcome"] for row in fleet.sessions("phone")] == ["completed"] * 2
    world.assert_totals_are_the_ledgers(tab)


def test_an_ended_lease_unfit_data_a_second_tab_and_a_revocation(world):
    tab, fleet, driver = world.tab, world.fleet, world.tab.browser.driver
    np.savez(fleet.folder / "secret.npz", x=X, y=Y + 31330)
    coordinator = world.serve(1000, server={"concurrency": 1, "session_timeout_s": 1})
    tab.start(isHeld=True, url="/data/secret.npz")
    [late] = world.logged(1)
    assert (late["outcome"], late["device_outcome"]) == ("timed_out", "timed_out")
    coordinator.terminate()
    coordinator.wait()

    coordinator = world.serve(1000)
    tab.run("tab.release()")
    assert "3133" in tab.reaches(cause="unsuitable")["reason"]
    until(lambda: "failed" in fleet.outcomes())
    assert "3133" not in str([row["detail"] for row in fleet.sessions("phone")])
    tab.run("tab.url = '/data/phone.npz'; agent.retry()")
    until(lambda: tab.status["sessions"] > 0)
    coordinator.terminate()
    coordinator.wait()

    first = driver.current_window_handle
    driver.switch_to.new_window("window")
    other = Tab(tab.browser, world.site)
    other.start(identity=world.identity, url="/data/phone.npz")
    other.reaches(state="blocked", cause="other_tab")
    second = driver.current_window_handle
    driver.switch_to.window(first)
    tab.stop()
    assert not tab.run("return tab.seen.some((status) => status.cause === 'replaced')")
    sessions = tab.status["sessions"]
    driver.switch_to.window(second)
    assert other.reaches(state="waiting")["sessions"] == sessions

    world.web.revoke("phone")
    assert "revoked" in other.reaches(state="refused", cause="revoked")["reason"]
    attempts = world.network.attempts
    other.run("dispatchEvent(new Event('online')); agent.retry(); await new Promise((done) => setTimeout(done, 500))")
    assert world.network.attempts == attempts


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


def test_joining_can_be_repeated_and_leaving_erases_all(world):
    tab, network, web = world.tab, world.network, world.web
    address, _, code = world.link.partition("#")
    assert tab.run("return library.join(value)", f" {address}#{code[:5].swapcase()} \n{code[5:]}\n") == world.identity
    assert tab.run("return library.join(value)", f"{address}#{code[:5]}-{code[5:]}).") == world.identity
    assert tab.run("return library.preview(value)", world.link)["name"] == "phone"

    def reason_of(call, value):
        with pytest.raises(PageError) as refusal:
            tab.run(f"await library.{call}(value)", value)
        return refusal.value.reason

    # The answer to a join is lost after the gateway has spent the link.
    link = web.link("second").replace(web.url, network.url)
    tab.run("const real = fetch; globalThis.fetch = async (...all) => { await real(...all); throw new TypeError(); }")
    assert reason_of("join", link) == "offline"
    tab.reload()
    assert tab.run("return library.preview(value)", link)["name"] == "second"
    second = tab.run("return library.join(value)", link)
    assert tab.run("return library.joined()") == [second, world.identity]
    assert [reason_of("join", bad) for bad in (address, "phone", f"{address}#%")] == ["malformed"] * 3

    for mistake, cause in ({"minrows": 1}, "no option"), ({"require": ["idle"]}, "charging or unmetered"):
        with pytest.raises(PageError, match=cause):
            tab.run("new library.Agent({examples() {}, runtimeUrl: '/', ...value})", {"identity": second} | mistake)
    tab.start()
    with pytest.raises(PageError, match="no model yet"):
        tab.predict()

    assert reason_of("sample", second) == "no_sample"
    web.samples["second"] = world.fleet.folder / "phone.npz"
    web.stop_gateway()
    web.start_gateway()
    sampled = tab.run("return [...new Uint8Array(await (await library.sample(value)).arrayBuffer())]", second)
    assert bytes(sampled) == web.samples["second"].read_bytes()

    # An agent that waits for the first to stop must not take its place once the identity is gone.
    options = "{identity: value, examples() {}, runtimeUrl: '/'}"
    tab.run(f"globalThis.other = new library.Agent({options}); await other.start()", world.identity)
    network.fail()
    assert reason_of("leave", world.identity) == "offline"
    network.is_down = False
    tab.run("await library.leave(value)", world.identity)
    until(lambda: set(tab.run("return [agent, other].map(({status}) => status.state)")) <= {"stopped", "refused"})
    assert reason_of("preview", world.identity) == "revoked"
    assert tab.run("return library.joined()") == [second]
    assert tab.databases() == ["fedwatt"]

    tab.run("IDBObjectStore.prototype.delete = () => { throw new DOMException('', 'UnknownError'); }")
    assert reason_of("forget", second) == "storage"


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


def test_of_two_browsers_with_one_identity_one_is_refused(world):
    driver = world.tab.browser.driver
    world.serve(1)
    world.tab.start(approved=False)
    world.tab.reaches(cause="declined")
    driver.switch_to.new_window("window")
    with Site() as site:  # another origin has storage and locks of its own
        Tab(world.tab.browser, site).start(identity=world.identity, approved=False)

    def causes():
        for window in driver.window_handles:
            driver.switch_to.window(window)
            yield world.tab.status["cause"]

    until(lambda: sorted(causes()) == ["declined", "replaced"])


def test_the_guides_example_trains_and_predicts_in_firefox(tmp_path, mlp_bundle):
    if not Firefox.program():
        pytest.skip("firefox is not installed")
    [example] = re.findall(r"```js\n(.*?)```", (ROOT / "docs/how-to/embed-in-a-site.md").read_text(), re.DOTALL)
    caller = """
        export default async function ([link, rows, labels]) {
          const agent = await takePart(link, rows, labels);
          while (agent.status.state !== "finished") await new Promise((go) => agent.addEventListener("change", go));
          return Promise.all(rows.slice(0, 50).map((row) => classify(agent, row)));
        }"""
    (tmp_path / "example.js").write_text(example.replace("fedwatt-web", "/web/src/index.js") + caller)
    with (
        web_fleet(tmp_path, is_tls=False) as web,
        closing(Fleet(tmp_path, None, mlp_bundle.folder)) as fleet,
        Site(data=tmp_path) as site,
        closing(Firefox(tmp_path / "profile")) as firefox,
    ):
        fleet.task(local={"steps": 60, "lr": 0.1}, server={"concurrency": 1}, stop={"max_versions": 2})
        coordinator = fleet.serve("--dashboard", "off")
        predicted = site.run(firefox, "/data/example.js", [web.link("phone"), X.tolist(), Y.tolist()])
        coordinator.ends()
    assert np.mean(predicted == Y[:50]) > 0.85
    assert [(row["outcome"], row["runtime"]) for row in fleet.sessions("phone")] == [("accepted", "web/wasm")] * 2
