"""Gives the final model to the devices that are online, once a stop rule has ended the run.

A *delivery* is a session in which a device downloads the last version in full precision and keeps it. It follows the
usual exchange, and is priced like any session, but the engine has no part in it: every device gets one, whether or not
it may train now. A device says in each check-in which final model it has, so serving a finished run again reaches only
those that lack this one.

Under [personal], a device that may train now also makes and scores its personal model in that session. Any other
device, and one that fails at that, is sent the plain model and only puts its local tensors in.

The coordinator waits for a device only while that is heard from and makes progress. There is one exception. Under a
green schedule a device makes its personal model in its window, and the coordinator waits up to a day for that.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count

from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.planning.days import DAY_S
from fedwatt_coordinator.run import personal_scores
from fedwatt_coordinator.run.delivery import delivery_lease, final_tag, personal_tag
from fedwatt_coordinator.run.delivery_budget import DeliveryBudget
from fedwatt_coordinator.service.estimates import ObservedUsage
from fedwatt_coordinator.service.intake import Intake
from fedwatt_coordinator.service.lookup import priced
from fedwatt_coordinator.service.personal_work import PersonalWork
from fedwatt_coordinator.service.progress import log as progress_log
from fedwatt_coordinator.service.roster import Roster
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.service.sessions import Session, Sessions
from fedwatt_coordinator.task.personal import for_final_model, for_training
from fedwatt_wire import capabilities
from fedwatt_wire.envelope import Message
from fedwatt_wire.frozen import Location, locations
from fedwatt_wire.manifest import WEIGHTS_FILE
from fedwatt_wire.messages import (
    RADIO_TAIL_S,
    SNAPSHOT_EVERY_S,
    Assign,
    Blob,
    Compression,
    Hello,
    Log,
    Offer,
    PersonalScores,
    Release,
    Usage,
)

log = logging.getLogger(__name__)

MAX_SILENCE_S = 10.0  # a device in a delivery checks in every 3 s, so one that is silent for this long is dead
MAX_STALL_S = 60.0  # without a chunk; twice the time of one on the slowest link that the protocol allows
MAX_AT_ONCE = 32  # deliveries; more would share the same uplink, and keep more radios waiting
ASSUMED_DOWNLINK_BPS = 20e6  # for the budget; the network's energy, which goes by bytes, matters far more
MAX_TRIES = 2  # for each device and tag, each time that the run is served


def _finals(hello: Hello) -> tuple[str, ...]:
    """Return the tags of the final models that a device keeps."""
    return (hello.final, *hello.finals) if hello.final else hello.finals


class Deliveries:
    """Opens and closes the deliveries. `sessions` moves their files, and `intake` enters their cost in the ledger.

    `instance` is the coordinator's unique name, and `send` queues a message for a device. `reserve` is that of the
    `FleetPort`.
    """

    def __init__(
        self,
        run: ServedRun,
        instance: str,
        sessions: Sessions,
        intake: Intake,
        roster: Roster,
        send: Callable[[str, Message], None],
        reserve: Callable[[dict[str, str]], set[str]],
    ) -> None:
        self._run, self._instance, self._send, self._reserve = run, instance, send, reserve
        self._taken: set[str] = set()  # the devices that are due a delivery, but are with another task
        self._sessions, self._intake, self._roster = sessions, intake, roster
        self._bundle_files = locations(run.bundle.manifest, run.bundle.folder)
        self._tag: str | None = None  # the final model's name, from `begin` until `end`
        self._hellos: dict[str, Hello] = {}  # the latest check-in of each online device
        self._waiting: dict[str, None] = {}  # the devices that may lack the model, in the order in which they came
        self._doubted: set[str] = set()  # the devices that let a session time out, and have sent nothing since
        self._heard_s: dict[str, float] = {}  # when each device in a delivery last sent anything
        self._tries, self._numbers = Counter[tuple[str, str | None]](), count(1)
        self._delivered: set[str] = set()
        self._personal_tag: str | None = None
        self._personalised: set[str] = set()  # the devices whose personal scores are recorded
        self._repeat_s = 0.0
        self._served_s = 0.0  # when no device last waited for lack of an aggregator
        self.budget = DeliveryBudget(run)
        self._with_bundle = run.db.devices_with_bundle()
        self._work = PersonalWork(run) if self.budget.is_limited and run.task.personal else None
        # Whether each device's window is open. A device is missing until its window has first opened.
        self._is_in_window: dict[str, bool] = {}
        self._awaited: set[str] = set()  # the devices whose window is still to come, or not yet over
        self._day_ends_s = 0.0
        self._restarting: dict[str, float] = {}  # until when to wait for each device that is taking its name back

    @property
    def is_busy(self) -> bool:
        return bool(self._heard_s or self._waiting or self._awaited or self._restarting or self._taken)

    @property
    def has_worked(self) -> bool:
        """Whether any delivery was opened."""
        return bool(self._tries)

    def begin(self, now_s: float, restarting: Iterable[str] = ()) -> None:
        """Start to deliver the run's latest version, to the devices that are online and to any that come.

        The `restarting` devices are waited for, as they count as online only once they have taken their names back.
        """
        self._restarting = dict.fromkeys(restarting, now_s + MAX_SILENCE_S)
        self._tag, self._day_ends_s, self._served_s = final_tag(self._run), now_s + DAY_S, now_s
        # Those that have trained go first, and so have the first claim on the budget.
        self._waiting = dict.fromkeys(sorted(self._hellos, key=lambda device: device not in self._with_bundle))
        if self._run.task.schedule:  # the windows are planned anew
            self._is_in_window.clear()
        if tag := personal_tag(self._run):
            self._personal_tag, self._personalised = tag, self._run.db.keep_personal_scores(tag)
        self._update_budget(*self._hellos)
        self.budget.close_training()

    def end(self) -> None:
        """Break off any delivery that is under way, and log how many devices have the model."""
        if self._tag is None:
            return
        for session in list(self._sessions):
            self._close(session, "interrupted", "the coordinator was stopped")
        has_it = self._delivered | set(filter(self._has_it, self._hellos))
        lacking = len(self._roster.online.keys() - has_it)
        note = f"; {lacking} online did not get it" if lacking else ""
        again = (
            "Those that are off get it when they return"
            if self._run.name
            else "Serve the run again to send it to others"
        )
        log.info("devices with the final model: %d%s. %s", len(has_it), note, again)
        unfinished = [device for device in has_it - self._personalised if self.budget.admit(device) == "all"]
        if self._personal_tag and unfinished:
            fix = f"{'resume the task' if self._run.name else 'serve again'} when they may train"
            log.warning("%d of them could not work on a personal model; %s", len(unfinished), fix)
        self.budget.warn_of_shortfall()
        self._tag = None
        self._waiting.clear()
        self._awaited.clear()
        self._restarting.clear()
        self._taken.clear()

    def check_in(self, device: str, hello: Hello, *, is_in_window: bool) -> None:
        """Take in a device's check-in. Without a green schedule, it always `is_in_window`."""
        self._hellos[device] = hello
        self._restarting.pop(device, None)
        if is_in_window or device in self._is_in_window:
            self._is_in_window[device] = is_in_window
        self._update_budget(device)
        if self._tag:
            self._waiting[device] = None

    def leave(self, device: str) -> None:
        """Forget a device that has gone offline. A delivery stays open for a moment, in case it reconnects."""
        self._hellos.pop(device, None)
        self.budget.forget(device)
        self._doubted.discard(device)
        self._taken.discard(device)

    def on_turn(self, device: str) -> None:
        """Note that a device which another task had is free."""
        if device in self._taken:
            self._taken.remove(device)
            self._waiting[device] = None

    def note_bundle(self, device: str, offer: Offer | None) -> None:
        """Note that a device has downloaded the bundle, and so needs less. `offer` is that of its session, if any."""
        self._with_bundle.add(device)
        if self._work and offer:
            self._work.note_rows(device, offer.rows)
        self._update_budget(device)

    def _update_budget(self, *devices: str) -> None:
        """Keep room in the budget for what these devices would be sent and would do, if they are online."""
        for device in devices if self.budget.is_limited else ():
            hello = self._hellos.get(device)
            if hello is None or not self._can_take(hello):
                self.budget.forget(device)
                continue
            has_bundle, download = device in self._with_bundle, Usage()
            if not self._has_it(device):
                size_bytes = self.budget.size_bytes(has_bundle=has_bundle)
                download = Usage(RADIO_TAIL_S + 8 * size_bytes / ASSUMED_DOWNLINK_BPS, download_bytes=size_bytes)
            work = self._work.of(device) if self._work and self._lacks_personal_model(device, hello) else None
            self.budget.expect(device, priced(hello.device), time.time(), download, work, has_bundle=has_bundle)

    def doubt(self, device: str) -> None:
        """Give a device no delivery until it is heard from again, as it may be dead."""
        self._doubted.add(device)

    def hear(self, device: str, now_s: float) -> None:
        """Note that a device has sent some message."""
        if device in self._heard_s:
            self._heard_s[device] = now_s
        if device in self._doubted:
            self._doubted.remove(device)
            if self._tag:
                self._waiting[device] = None

    def on_offer(self, session: Session, offer: Offer, now_s: float) -> None:
        """Close a delivery, as its device has said with an empty offer that it has stored the model."""
        session.seen.saw_offer(offer, now_s)
        self._delivered.add(device := session.lease.device)
        self._with_bundle.add(device)
        if self._personal_tag and session.assign.uses_data:
            personal_scores.record(self._run, self._personal_tag, device, offer.personal or PersonalScores())
            self._personalised.add(device)
        self._close(session, "delivered", "")

    def on_log(self, device: str, record: Log) -> None:
        """Take in a usage record: close a delivery that the device has given up, or learn what its training costs."""
        if (session := self._sessions.get(device, record.session)) and session.assign.final:
            outcome = record.outcome if record.outcome in ("failed", "timed_out") else "dropped"
            self._close(session, outcome, record.detail)
        elif self._work and not self._tag and record.outcome == "completed":
            was_known = self._work.is_known
            if self._run.db.session(record.session, device):  # the ledger has only what has passed the checks
                self._work.note_usage(device, self._run.db.usage(record.session))
            self._update_budget(*([device] if was_known else self._hellos))

    def tick(self, now_s: float) -> None:
        """Give up on the devices that are dead or stuck, start on those that wait, and repeat what may be lost."""
        if self._tag is None:
            return
        self._restarting = {device: until_s for device, until_s in self._restarting.items() if now_s < until_s}
        for session in list(self._sessions):
            if not session.is_served:  # its device may know nothing of it yet
                self._heard_s[session.lease.device] = now_s
            if now_s - self._heard_s[session.lease.device] > MAX_SILENCE_S:
                self._close(session, "timed_out", "it fell silent while it was sent the final model")
                self._roster.leave(session.lease.device)
            elif now_s - session.seen.moved_s > session.assign.lease_s:
                self._tries[session.lease.device, session.assign.final] = MAX_TRIES
                fix = "; raise server.session_timeout_s if fine-tuning takes long" if session.assign.uses_data else ""
                self._close(session, "timed_out", f"it made no progress with the final model{fix}")
        if now_s >= self._repeat_s:
            self._repeat_s = now_s + SNAPSHOT_EVERY_S
            for session in self._sessions:
                self._intake.impute(session)
                if session.is_served and (hello := self._hellos.get(session.lease.device)):
                    self._send(session.lease.device, replace(session.assign, instance=hello.instance))
        if not (self._waiting and self._sessions.hold):
            self._served_s = now_s
        elif now_s - self._served_s > MAX_STALL_S:
            log.warning("the final model cannot be sent. %s", self._sessions.hold)
            self._waiting.clear()
        was_waiting = bool(self._awaited)
        for device, tag in self._next_devices():
            lease_s = max(MAX_STALL_S, self._run.task.server.session_timeout_s if tag == self._personal_tag else 0)
            lease = delivery_lease(self._run, self._instance, next(self._numbers), device, now_s, lease_s)
            if self._reserve({device: lease.session}):
                self._open(lease, tag)
            else:
                self._taken.add(device)
        if now_s >= self._day_ends_s:
            self._awaited.clear()
        elif self._awaited and not was_waiting:
            progress_log.info(
                "devices make their personal models in their windows; Ctrl-C ends the wait of up to a day"
            )

    def _next_devices(self) -> Iterator[tuple[str, str | None]]:
        """Take devices off the waiting list while there is room. Yield those that need a model, each with its tag."""
        while self._waiting and len(self._heard_s) < MAX_AT_ONCE and self._sessions.room != 0:
            device = next(iter(self._waiting))
            del self._waiting[device]
            hello = self._hellos.get(device)
            if hello is None or device not in self._roster.online or device in self._heard_s or device in self._doubted:
                continue
            if not self._can_take(hello) or self.budget.admit(device) == "nothing":
                continue
            is_due = self.budget.admit(device) == "all" and self._lacks_personal_model(device, hello)
            self._awaited.discard(device)
            if is_due and self._is_in_window.get(device) and not hello.idle:
                yield device, self._personal_tag
                continue
            if is_due and self._run.task.schedule and self._is_in_window.get(device, True):
                self._awaited.add(device)
            is_of_use = device in self._with_bundle or not self._run.split.local  # or those would be untrained
            if is_of_use and not self._has_it(device) and self._tries[device, self._tag] < MAX_TRIES:
                yield device, self._tag

    def _can_take(self, hello: Hello) -> bool:
        """Return whether a device's agent could use the final model, and may download it now."""
        personal = for_training(self._run.task.personal, self._run.split)
        lacking = capabilities.missing_for_delivery(hello.capabilities, self._run.bundle.manifest, personal)
        return not lacking and not hello.is_metered

    def _has_it(self, device: str) -> bool:
        """Return whether an online device has the final model, with or without a personal one."""
        kept = [tag.partition("-")[0] for tag in _finals(self._hellos[device])]
        return device in self._delivered or self._tag in kept

    def _lacks_personal_model(self, device: str, hello: Hello) -> bool:
        """Return whether a device has yet to make and score its personal model, and its agent could do that."""
        tag, task = self._personal_tag, self._run.task
        if task.personal is None or self._tries[device, tag] >= MAX_TRIES:
            return False
        if device in self._personalised and (device in self._delivered or tag in _finals(hello)):
            return False
        if task.privacy and capabilities.missing_for_privacy(hello.capabilities, is_masked=task.privacy.masking):
            return False
        return not capabilities.missing(hello.capabilities, self._run.bundle.manifest, task.local, Compression(), ())

    def _open(self, lease: Lease, tag: str | None) -> None:
        """Open a delivery, enter it in the ledger, and tell its device."""
        run, device = self._run, lease.device
        # The checkpoint itself is sent, whatever the task's compression.
        weights = Blob(run.latest.sha256, run.bundle.manifest.files[WEIGHTS_FILE].size_bytes)
        personal = for_training(run.task.personal, run.split)
        if tag == self._personal_tag:
            personal = for_final_model(run.task.personal, run.split, run.task.local)
        assign = Assign(
            run=run.id,
            session=lease.session,
            version=lease.version,
            manifest=run.manifest_download[0],
            weights=weights,
            recipe=lease.local,
            seed=lease.seed,
            lease_s=lease.deadline_s - lease.started_s,
            only_scores=True,
            instance=self._hellos[device].instance,
            final=tag,
            statistics=run.parts.device_statistics if tag == self._personal_tag else (),
            personal=personal,
            privacy=run.terms,
            dataset=run.task.dataset,
            task=run.name,
        )
        own = run.manifest_download, (weights, run.folder.checkpoint(lease.version))
        files = self._bundle_files | {blob.sha256: Location(blob, path) for blob, path in own}
        seen = ObservedUsage(lease.started_s, is_in_doubt=self._hellos[device].serial is not None)
        session = Session(lease, assign, self._roster.online[device], files, seen)
        self._sessions.add(session)
        self._heard_s[device] = lease.started_s
        self._tries[device, tag] += 1
        run.db.add_session(lease, time.time())
        self._intake.impute(session)
        if session.is_served:
            self._send(device, assign)

    def _close(self, session: Session, outcome: str, detail: str) -> None:
        """Record a delivery's outcome and tell its device. One that failed is tried again when the device checks in."""
        lease, run = session.lease, self._run
        self._sessions.remove(lease)
        del self._heard_s[lease.device]
        self._intake.impute(session)
        run.db.end_session(lease.session, run.elapsed_s)
        run.db.settle(lease.session, outcome, detail)
        self._send(lease.device, Release(lease.session, "received" if outcome == "delivered" else outcome, detail))
        if outcome not in ("delivered", "interrupted"):
            log.warning("%s did not get the final model: %s", lease.device, detail or outcome)
            if session.assign.uses_data:  # the plain model may still reach it
                self._waiting[lease.device] = None
