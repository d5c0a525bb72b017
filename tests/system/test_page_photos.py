"""Photos that a person adds on the page train a model, and stay in the browser."""

import base64
import io
import runpy
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import fedwatt
from tests.support.phones import page_fleet
from tests.support.photos import picture, save
from tests.support.waiting import until

EXAMPLE = Path(__file__).parents[2] / "examples/photos/model.py"
SECRET = "my-secret-holiday"
SIDE_PX, WINDOW_BYTES = 64, 48
STORED_PHOTOS = """
const done = arguments[0], opening = indexedDB.open("fedwatt-page /");
const asUrl = (blob) => new Promise((resolve) => {
  Object.assign(new FileReader(), {onload: ({target}) => resolve(target.result)}).readAsDataURL(blob);
});
opening.onsuccess = () => opening.result.transaction("photos").objectStore("photos").getAll().onsuccess = ({target}) =>
  Promise.all(target.result.flatMap(({photo, thumbnail}) => [asUrl(photo), asUrl(thumbnail)])).then(done);"""
LEAK = """
const [byHttp, bySocket, done] = arguments;
await fetch("api/preview", {method: "POST", body: byHttp});
const socket = new WebSocket(location.href.replace("http", "ws") + "mqtt", "mqtt");
socket.onopen = () => socket.send(new Uint8Array(bySocket));
socket.onclose = () => done();"""


def traces_of(file):
    """Return short pieces of a photo's file, pixels and normalised pixels, each as it is and in Base64."""
    pixels = np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))
    rgba = np.asarray(Image.fromarray(pixels).convert("RGBA"))
    traces = set()
    for content in file, pixels.tobytes(), rgba.tobytes(), pixels.transpose(2, 0, 1).tobytes():
        start = len(content) * 2 // 3
        for shift in range(3):  # Base64 encodes three bytes at a time
            window = content[start + shift : start + shift + WINDOW_BYTES]
            if len(set(window)) > 8:  # a flat patch could turn up anywhere
                traces |= {window, base64.b64encode(window)}
    return traces


def photos_in(capture, files):
    return [name for name, file in files.items() if any(trace in capture for trace in traces_of(file))]


def test_photos_fine_tune_a_pretrained_backbone_and_are_never_sent(tmp_path, real_data):
    with np.load(real_data / "images/cifar10_jpeg_subset.npz") as cifar:
        names, x, y = list(cifar["classes"]), cifar["x_train"], cifar["y_train"].ravel()
    own, new = {}, {}
    for name in "horse", "ship":
        images = [Image.fromarray(row).resize((SIDE_PX, SIDE_PX)) for row in x[y == names.index(name)][:36]]
        own[name] = [
            save(image, tmp_path / f"device-1/{name}/{SECRET}-{at}.jpg") for at, image in enumerate(images[:16])
        ]
        new[name] = [save(image, tmp_path / f"test/{name}/{at}.jpg") for at, image in enumerate(images[16:])]
    model = runpy.run_path(str(EXAMPLE))["build"](tmp_path)
    example = {"pixel_values": torch.randn(4, 3, SIDE_PX, SIDE_PX), "labels": torch.arange(4) % 2}
    bundle = fedwatt.export(model, example, tmp_path / "bundle").bundle
    assert sum(np.prod(tensor.shape) for tensor in bundle.manifest.parameters) == 2 * 513, "only the head is trained"

    with page_fleet(tmp_path, bundle.folder) as fleet:
        local = {"batch_size": 16, "epochs": 5, "optimizer": "adamw", "lr": 0.002}
        fleet.task(eval_data="test", local=local, server={"concurrency": 1}, stop={"max_versions": 3})
        coordinator, phone = fleet.serve(), fleet.phone("a")
        phone.visit(fleet.link("a"))
        phone.sees("Add at least 8 photos")
        phone.check_screen("terms-with-photos")
        phone.pick('[data-class="horse"] input[capture]', own["horse"][0])
        phone.sees("1 photo so far. Add at least 7 more")
        phone.add_photos("horse", own["horse"][1:])
        phone.add_photos("ship", own["ship"])
        phone.sees("32 photos")
        phone.tap("Start training")
        coordinator.ends(timeout_s=300)
        phone.sees("Finished", "This is the finished model")
        assert fleet.outcomes() == {"accepted": 3}
        assert fleet.report()["metrics"]["accuracy"] >= 0.8

        right = 0
        for name, path in [(name, path) for name, paths in new.items() for path in paths[:4]]:
            phone.pick("#trial-photo input:not([capture])", path)
            right += phone.shows("#answers", "% sure").startswith(f"It says {name}")
        assert right >= 7
        phone.check_screen("finished-with-photo")
        fleet.assert_ledger_matches(phone, "a")
        assert phone.errors() == []

        files = {path: path.read_bytes() for path in tmp_path.glob("*/*/*.jpg")}
        stored = phone.driver.execute_async_script(STORED_PHOTOS)
        files |= {at: base64.b64decode(url.partition(",")[2]) for at, url in enumerate(stored)}
        assert len(files) == 72 + 2 * 32
        capture = fleet.relay.capture()
        assert b"POST /api/join" in capture
        assert b"/up/a/chunk" in capture
        assert photos_in(capture, files) == []
        assert SECRET.encode() not in capture
        # Nor is there room for the photos in any other form: 32 of them as the model takes them are 1.5 MB.
        by_socket = sum(len(sent) for sent in fleet.relay.sent if sent.startswith(b"GET /mqtt"))
        assert by_socket < 3 * 4 * 2 * 513 + 30_000

        # The same search finds a photo that is sent, in either way.
        posted, pixels = own["ship"][0], np.asarray(Image.open(own["horse"][0]))
        phone.driver.execute_async_script(LEAK, base64.b64encode(files[posted]).decode(), pixels.ravel().tolist())
        assert {posted, own["horse"][0]} <= set(photos_in(fleet.relay.capture(), files))


def linear_bundle(folder, classes):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, len(classes)))
    return fedwatt.export(model, (torch.rand(4, 3, 8, 8), torch.arange(4) % 2), folder, classes=classes).bundle.folder


def test_a_new_run_needs_new_consent_and_photos_for_other_classes_wait_for_a_choice(tmp_path):
    markup = "<img src=x onerror=alert(1)> & a name that is long enough to need a second line"
    many = [markup, *(f"bird {number}" for number in range(996)), "sandhill crane", "crane", "Cat"]
    paths = [save(picture(seed, (800, 600), seed % 2), tmp_path / f"{seed}.jpg") for seed in range(20)]
    with page_fleet(tmp_path, linear_bundle(tmp_path / "two", ["cat", "dog"])) as fleet:
        fleet.task(server={"concurrency": 1}, stop={"max_versions": 1})
        coordinator, phone = fleet.serve(), fleet.phone("a")
        phone.visit(fleet.link("a"))
        phone.add_photos("cat", [paths[0], tmp_path / "task.toml", *paths[1:4]])
        phone.shows("#message", "Could not add 1 photo. task.toml")
        phone.add_photos("dog", paths[3:7])
        phone.shows("#message", "3.jpg: It is in “cat” already")
        phone.tap("Start training")
        phone.sees("Waiting for your data", "Add 1 more photo below")
        phone.click('[data-class="dog"] .thumbnails button')
        phone.check_screen("remove-photo")
        phone.tap("Remove")
        phone.sees("Add 2 more photos below")
        assert fleet.sessions("a") == []
        phone.add_photos("cat", paths[7:15])
        coordinator.ends()
        phone.sees("Finished")
        assert [row["examples"] for row in fleet.sessions("a")] == [14]

        fleet.bundle, fleet.run = linear_bundle(tmp_path / "many", many), tmp_path / "second"
        fleet.task(server={"concurrency": 1}, stop={"max_versions": 1})
        coordinator = fleet.serve()
        phone.sees("asks you to help train a new model", "not used: 14 photos", "Add at least 8 photos", "other 988")
        phone.driver.refresh()
        phone.sees("not used: 14 photos", markup.replace("(1)", r"\(1\)"))
        phone.check_screen("new-task")
        phone.sees("model of the earlier task")
        phone.add_photos("bird 0", [paths[0]])  # the earlier task keeps its own copy
        phone.sees("1 photo so far", "not used: 14 photos")
        phone.click('[data-class="bird 0"] .thumbnails button')
        phone.tap("Remove")
        phone.sees("Add at least 8 photos", "not used: 14 photos")
        phone.tap("Use 12 photos")
        phone.sees("not used: 2 photos", "12 photos. That is enough")
        phone.find("#search input").send_keys(" CRANE")
        until(lambda: phone.count("#classes > li") == 2)
        phone.add_photos("crane", paths[15:])
        phone.sees("17 photos")
        phone.check_screen("search")
        phone.tap("Erase")
        phone.tap("Erase")
        until(lambda: "not used" not in phone.text("main"))
        assert fleet.sessions("a") == []
        phone.tap("Start training")
        coordinator.ends()
        assert [(row["outcome"], row["examples"]) for row in fleet.sessions("a")] == [("accepted", 17)]


def test_a_dead_coordinator_is_not_shown_as_training_and_its_weights_never_answer_for_the_next_task(tmp_path):
    paths = [save(picture(seed, (80, 60), seed % 2), tmp_path / f"{seed}.jpg") for seed in range(8)]
    with page_fleet(tmp_path, linear_bundle(tmp_path / "first", ["cat", "dog"])) as fleet:
        fleet.task(local={"steps": 300}, server={"concurrency": 1}, stop={"max_versions": 10_000})
        coordinator, phone = fleet.serve(), fleet.phone("a")
        phone.visit(fleet.link("a"))
        phone.add_photos("cat", paths)
        phone.tap("Start training")
        phone.sees("still learning", "Learning from the data")
        coordinator.kill()
        coordinator.wait()
        phone.driver.refresh()
        phone.sees("No task is running")
        assert not phone.holds_screen()

        fleet.bundle, fleet.run = linear_bundle(tmp_path / "second", ["oak", "elm", "ash"]), tmp_path / "next"
        fleet.task(server={"concurrency": 1})
        fleet.serve()
        phone.sees("a new model", "model of the earlier task")
        phone.tap("Start training")
        phone.sees("Waiting for your data")
        assert "Try the model" not in phone.text("main")
