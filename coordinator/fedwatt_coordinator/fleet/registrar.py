"""The registrar: a client of the fleet's broker that enrols devices by their codes and renews their certificates.

`fedwatt_wire.enrollment` has the theory of operation, and `admission.py` makes the decisions.
"""

import fcntl
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from fedwatt_coordinator.fleet import admission
from fedwatt_coordinator.fleet.folder import AUTHORITY_FILE, FleetFolder
from fedwatt_coordinator.fleet.mosquitto import REGISTRAR_USER
from fedwatt_coordinator.fleet.page import LOOPBACK
from fedwatt_coordinator.fleet.supervisor import await_broker
from fedwatt_wire import FedwattError
from fedwatt_wire.connection import BrokerUnreachableError, Connection
from fedwatt_wire.enrollment.code import x509_name
from fedwatt_wire.enrollment.messages import ANSWER, ENROLL, RENEW, Answer, Enroll
from fedwatt_wire.files import blob_of
from fedwatt_wire.inbox import Inbox, RawMessage
from fedwatt_wire.rate_limited_log import RateLimitedLog
from fedwatt_wire.schema import SchemaError, as_text, from_json, to_json
from fedwatt_wire.topics import REGISTRAR, Topics

log = logging.getLogger(__name__)

POLL_S = 0.5  # how soon it notices a lost broker, or that the fleet's other registrar has gone
MAX_REQUESTS_PER_S, MAX_REQUEST_BYTES = 5, 4096  # from one code or one device


class Registrar:
    """Answers requests from a thread of its own, at the broker `url`, which by default is the fleet's on this machine.

    Both `fedwatt broker` and a coordinator run one. The first to start serves, and the other takes over when it ends.
    """

    def __init__(self, folder: FleetFolder, url: str | None = None) -> None:
        self._folder, self._url, self._stopping = folder, url, threading.Event()
        self._connection: Connection | None = None
        self._warn = RateLimitedLog(log).warn
        self._second, self._requests = 0, Counter[str]()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Serve for the length of a `with` block."""
        thread = threading.Thread(target=self._keep_serving, name="registrar", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            if connection := self._connection:
                connection.stop()
            thread.join(2 * POLL_S)  # it may be waiting for a broker, and every step is safe to interrupt

    def _keep_serving(self) -> None:
        while not self._stopping.is_set():
            # The lock is on the authority's file, as that is never replaced. Whoever runs the broker reports its loss.
            try:
                with (
                    suppress(BlockingIOError, BrokerUnreachableError),
                    (self._folder.path / AUTHORITY_FILE).open() as file,
                ):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._serve()
            except (FedwattError, OSError, ValueError) as error:
                self._warn("failure", f"devices cannot enrol or renew for now: {error}")
            self._stopping.wait(POLL_S)

    def _serve(self) -> None:
        """Connect, and answer requests until the connection is lost. The broker may come back at another port."""
        register = self._folder.register()
        broker = self._folder.authority().log_in(x509_name(REGISTRAR_USER), self._url or register.url(host=LOOPBACK))
        topics = Topics(register.name)
        filters = [topics.of(REGISTRAR, "+", kind) for kind in (ENROLL, RENEW)]
        self._connection = Connection(broker, REGISTRAR_USER, Inbox(limits_senders=True), filters, logs_losses=False)
        with closing(self._connection) as connection:
            connection.open(reconnects=False)
            while connection.is_online and not self._stopping.is_set():
                messages = (item for item in connection.take(POLL_S) if isinstance(item, RawMessage))
                if requests := list(filter(self._is_within_limits, messages)):
                    for user, answer in self._answer(requests):
                        connection.publish(topics.of(REGISTRAR, user, ANSWER), to_json(answer).encode(), qos=1)

    def _is_within_limits(self, request: RawMessage) -> bool:
        """Count a request against its sender's limit, and return whether to handle it."""
        if self._second != (second := int(time.monotonic())):
            self._second = second
            self._requests.clear()
        self._requests[request.sender] += 1
        if self._requests[request.sender] <= MAX_REQUESTS_PER_S and len(request.payload) <= MAX_REQUEST_BYTES:
            return True
        self._warn("limit", f"dropping requests from {request.sender!r:.80}: they are too many or too large")
        return False

    def _answer(self, requests: list[RawMessage]) -> list[tuple[str, Answer]]:
        """Return each sender with its answer, once the decisions are on disk and the broker admits the new members."""
        authority, answers = self._folder.authority(), []
        with self._folder.changing() as change:
            members_before = len(change.register.members)
            for request in requests:
                try:
                    if request.kind == RENEW:
                        change.register, answer = admission.renew(change.register, authority, request.sender)
                    else:
                        enroll = from_json(request.payload, Enroll)
                        change.register, answer = admission.enroll(change.register, authority, request.sender, enroll)
                except SchemaError as error:
                    answer = Answer(refusal=as_text(f"the request is not valid: {error}"))
                if answer.grant is None:
                    self._warn("refusal", f"refused the request of {request.sender!r:.80}: {answer.refusal}")
                answers.append((request.sender, replace(answer, request_sha256=blob_of(request.payload).sha256)))
        for member in change.register.members[members_before:]:
            log.info("enrolled %s by its code", member.name)
        await_broker(self._folder)
        return answers
