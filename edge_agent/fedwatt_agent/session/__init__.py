"""The life cycle of a device's sessions, as a state machine without I/O.

Theory of operation
-------------------

`SessionLogic.handle(event, now_s)` takes one event and returns a list of actions. It reads no clock, opens no file
and sends nothing. Its driver, `fedwatt_agent.service.Agent`, carries out the actions and feeds their results back as
events. So a test can play through any order of messages and failures without a network.

A *log* here is a `Log` message, which the glossary calls a usage record. A `Hello` is a check-in, and a
`Call` names the coordinator's run and asks for one. `Assign` gives the device a session, `Offer` says that its delta is
ready, and `Release` ends it. A `Receipt` says that the coordinator has stored a log.

**States.** A device has at most one session, which passes through three phases:

    no session --Assign--> download --Downloaded--> compute --Trained--> upload --Release--> no session

A session can end early in any phase: on `Release` or `Faulted`, when its lease (its time limit) runs out, when the
device becomes unavailable or is stopping, or when a newer `Assign` or another run takes over. A fleet service gives
a device sessions of several runs in turn. The *current run* is the one that was named last.

A *delivery* is a session whose `Assign` has `final` set: the device downloads a finished run's model and stores it, and
its `Offer` is empty. It goes ahead whether or not the device may train, unless the network is metered. Its lease starts
afresh with each chunk, as a large model may need long, and the device checks in often, to show that it is alive. One
in which the device also makes its personal model from its data needs the training conditions, like any session.

**Events** are either messages from the coordinator (`CoordinatorEvent`) or reports from the driver (`DriverEvent`).

**Actions** start a phase's work (`Download`, `Train`), stop it (`Halt`), publish a message (`Send`), or change the
logs on disk (`Record`, `Forget`). The upload needs no action: the coordinator pulls the delta once it has the `Offer`.

Any message may be lost, repeated or late, and the agent may be killed at any time. Three rules deal with that:

1. Whatever matters is repeated until it is answered: `Offer` until `Release`, and a session's `Log` until `Receipt`.
   `Hello` is repeated until `Noted`; `check_ins.py` has the rules.
2. Repeats are harmless. An `Assign` for the current session or for one that has ended is ignored.
3. While a session runs, a log with the outcome "died" is kept up to date on disk. The real log replaces it at the end.
   After a kill, the next start finds that log and delivers it, so the energy that was spent is still counted.

Under privacy terms, the offer and the log leave out every figure that comes from the data: its counts, loss and scores.
"""

from fedwatt_agent.session.actions import Action, Download, Forget, Halt, Record, Send, Train
from fedwatt_agent.session.events import (
    Availability,
    CoordinatorEvent,
    Downloaded,
    DriverEvent,
    Event,
    Faulted,
    HasModels,
    Metered,
    Online,
    Stopping,
    Tick,
    Trained,
)
from fedwatt_agent.session.logic import SessionLogic

__all__ = [
    "Action",
    "Availability",
    "CoordinatorEvent",
    "Download",
    "Downloaded",
    "DriverEvent",
    "Event",
    "Faulted",
    "Forget",
    "Halt",
    "HasModels",
    "Metered",
    "Online",
    "Record",
    "Send",
    "SessionLogic",
    "Stopping",
    "Tick",
    "Train",
    "Trained",
]
