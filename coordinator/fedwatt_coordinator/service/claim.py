"""One coordinator to a fleet: two would take each other's devices in turn, and neither would finish a round."""

import time

from fedwatt_wire import FedwattError
from fedwatt_wire.link import Link, Received
from fedwatt_wire.messages import Claim
from fedwatt_wire.topics import COORDINATORS

ANSWER_WITHIN_S = 0.5


def _taken(fleet: str) -> FedwattError:
    return FedwattError(
        f"another coordinator is serving the fleet {fleet!r} on this broker; "
        "stop it, or use another --fleet here and on the agents"
    )


def answer(link: Link, instance: str, fleet: str, claim: Claim) -> None:
    if claim.instance == instance:
        return
    if claim.serving:  # the answer to our own claim, from a coordinator that was busy evaluating
        raise _taken(fleet)
    link.send(COORDINATORS, Claim(instance, serving=True))


def claim_fleet(link: Link, instance: str, fleet: str) -> None:
    link.send(COORDINATORS, Claim(instance, serving=False))
    deadline_s = time.monotonic() + ANSWER_WITHIN_S
    while (left_s := deadline_s - time.monotonic()) > 0:
        for event in link.poll(left_s):
            match event:
                # Of two that start together, the one with the lower name stays.
                case Received(message=Claim(other, serving)) if serving or other < instance:
                    raise _taken(fleet)
