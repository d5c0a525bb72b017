"""How a site joins a fleet with the browser library, and leaves it."""

import re
from contextlib import closing

import numpy as np
import pytest

from tests.support.browser import Firefox
from tests.support.fleet import Fleet
from tests.support.gateway import web_fleet
from tests.support.tab import PageError, Tab
from tests.support.waiting import until
from tests.support.web import ROOT, Site
from tests.support.web_world import X, Y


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
