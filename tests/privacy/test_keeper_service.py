"""A keeper's process, asked by several tasks at once."""

import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest

from fedwatt_coordinator.keeper.folder import KeeperFolder
from fedwatt_coordinator.keeper.service import KeeperService
from fedwatt_wire.broker import Broker
from fedwatt_wire.files import blob_of
from fedwatt_wire.keepers import Query, Response
from fedwatt_wire.link import Link, Received
from fedwatt_wire.messages import Chunk, Want
from fedwatt_wire.schema import to_json
from fedwatt_wire.topics import Topics
from fedwatt_wire.transfer import Inbound
from tests.support.masking import MaskedRun, model
from tests.support.samples import DEVICE

pytestmark = pytest.mark.slow


@pytest.fixture
def ask_together(tmp_path, mosquitto):
    """Return a function that puts requests to one keeper, all at once, and returns each reply or refusal."""
    broker, topics, run = Broker.parse(mosquitto.url), Topics("fleet"), MaskedRun(tmp_path, model((1,)))
    keeper = KeeperService(run.keepers[0], KeeperFolder(run.folders[0]), DEVICE, broker, topics)
    thread, link = threading.Thread(target=keeper.run), Link(broker, topics, "coordinator")

    def ask(requests):
        texts = {blob_of(text).sha256: text for text in (to_json(request).encode() for request in requests)}
        downloads, replies, deadline_s = {}, {}, time.monotonic() + 60
        while len(replies) < len(texts):
            assert time.monotonic() < deadline_s
            for key in texts.keys() - replies.keys():
                link.send("k1", Query(blob_of(texts[key])))
            for event in link.poll(0.1):
                match event.message if isinstance(event, Received) else None:
                    case Want(key) if key in texts:
                        link.send("k1", Chunk(key, 0, texts[key]))
                    case Response(key, refusal=refusal) if refusal and key in texts:
                        replies[key] = refusal
                    case Response(key, reply) if key in texts.keys() - downloads.keys():
                        downloads[key] = Inbound(reply, tmp_path / key)
                    case Chunk() as chunk:
                        for download in downloads.values():
                            download.accept(chunk, time.monotonic())
            for key, download in downloads.items():
                if download.is_complete:
                    replies[key] = download.path.read_bytes()
                elif want := download.want(time.monotonic()):
                    link.send("k1", want)
        return [replies[key] for key in texts]

    thread.start()
    with closing(link):
        link.open()
        yield ask
    keeper.stop()
    thread.join()


def release(run, version=1):
    return run.request(version, [run.upload(name)[0] for name in "abc"])


def test_requests_that_overlap_each_get_their_own_reply_under_their_own_runs_rules(tmp_path, ask_together):
    first, second = (MaskedRun(tmp_path, model((size,)), name=f"run-{size}") for size in (200_000, 150_000))
    requests = release(first), release(second)
    assert ask_together(requests) == [first.ask(requests[0]), second.ask(requests[1])]

    later = first.request(2, [first.upload(name, 1)[0] for name in "abc"])
    borrowed = replace(second.request(2, []), entries=later.entries)
    released, refusal = ask_together([later, borrowed])
    assert released == first.ask(later)
    assert "does not open" in refusal
    again, replayed = ask_together([requests[1], requests[0]])
    assert again == second.ask(requests[1])
    assert "already released version 2" in replayed
