"""Holds the agent to tests/vectors/check_ins.json. edge_agent/web/test/checkins.test.js reads the same file."""

import json
from pathlib import Path
from random import Random

import pytest

from fedwatt_agent import session
from fedwatt_wire.envelope import decode
from fedwatt_wire.messages import Hello
from tests.support.samples import DEVICE

VECTORS = json.loads((Path(__file__).parents[1] / "vectors/check_ins.json").read_text())


class LongestWaits(Random):
    def random(self):
        return 1.0


def event_of(kind, fields):
    if kind == "online":
        return session.Online()
    return decode(kind, json.dumps(VECTORS["defaults"].get(kind, {}) | fields).encode())


@pytest.mark.parametrize("vector", VECTORS["cases"], ids=lambda vector: vector["case"])
def test_when_a_device_checks_in(vector):
    logic, hellos_s = session.SessionLogic(DEVICE, [], LongestWaits(), "me"), []

    def handle(event, now_s):
        for action in logic.handle(event, now_s):
            if isinstance(action, session.Send) and isinstance(action.message, Hello):
                hellos_s.append(now_s)
                assert action.message.serial == len(hellos_s)

    def wait_until(until_s):
        while hellos_s and logic.wake_s <= until_s:
            handle(session.Tick(), logic.wake_s)

    for now_s, kind, fields in vector["events"]:
        wait_until(now_s)
        handle(event_of(kind, fields), now_s)
    wait_until(vector["until_s"])
    assert hellos_s == vector["hellos_s"]
