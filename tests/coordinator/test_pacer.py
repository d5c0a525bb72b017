"""For how long a dispatcher with aggregators leaves messages to gather."""

import pytest

from fedwatt_coordinator.dispatch.aggregators import FULL_BATCH, Pacer
from fedwatt_wire.link import Received
from fedwatt_wire.messages import Bye, Want

BYE, WANT = Received("a", Bye()), Received("a", Want("0" * 64, (0,)))


@pytest.mark.parametrize(
    ("events", "sessions", "age_s", "pause_s"),
    [
        ([BYE], 10, 0, 0.04),
        ([BYE], 1, 1, 0.1),
        ([BYE], 1000, 1000, 0.2),
        ([BYE], 0, 1000, 0),
        ([], 10, 1, 0),
        ([BYE, WANT], 10, 1, 0),
        ([BYE] * FULL_BATCH, 10, 1, 0),
    ],
)
def test_the_pause_is_small_beside_the_open_sessions_and_holds_up_no_transfer(events, sessions, age_s, pause_s):
    pacer = Pacer()
    pacer.note_session(5)
    pacer.note_batch(events, 5 + age_s)
    assert pacer.pause_s(sessions, 5 + age_s) == pytest.approx(pause_s)
    assert pacer.pause_s(sessions, 5.3 + age_s) == 0
