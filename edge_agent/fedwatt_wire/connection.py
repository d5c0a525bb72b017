"""One MQTT connection that reconnects by itself. Only this and `mqtt_client` use the MQTT library.

The caller's own thread reads and writes the socket, inside `take`, because passing each chunk to another thread costs
more than handling it. A background thread has two jobs. It reconnects after a loss, and it polls the socket when the
caller has been busy for long, so that the broker's keepalive does not run out.
"""

import logging
import math
import random
import select
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import paho.mqtt.client as mqtt

from fedwatt_wire import tls_errors
from fedwatt_wire.broker import Broker
from fedwatt_wire.errors import FedwattError
from fedwatt_wire.inbox import Connected, Inbox, RawMessage
from fedwatt_wire.mqtt_client import Subscriptions, new_client
from fedwatt_wire.rate_limited_log import RateLimitedLog

log = logging.getLogger(__name__)

# How long to try to open a socket, and how long then to wait for the broker to accept the login and subscriptions.
CONNECT_TIMEOUT_S, ANSWER_TIMEOUT_S = 5.0, 10.0
MAX_RECONNECT_S = 30.0  # the longest wait between two attempts to reconnect
MAX_READ_AT_ONCE = 64  # messages in one poll, so that a flood cannot keep the caller from its other work
_DOT_HINT = ", as NATS 2.9 does not if --id or --fleet has a dot"


class BrokerUnreachableError(FedwattError):
    """No broker answered. Unlike a refusal, this may be temporary."""


class CertificateRefusedError(FedwattError):
    """The broker has turned down this client's certificate, or wants one."""


def reconnect_delay_s(failures: int, rng: random.Random) -> float:
    """Return an exponential backoff with jitter, so that a fleet which lost its broker does not return all at once."""
    return min(1.5 ** min(failures, 16), MAX_RECONNECT_S) * rng.uniform(0.25, 1)


class Connection:
    """Publishes messages, and puts those that arrive into `inbox`.

    It subscribes to the topic filters in `filters` and `optional`, and counts as online once the broker has granted all
    of `filters`. `will` is MQTT's last will: a topic and a payload that the broker publishes if the connection dies.
    A caller that handles a lost connection itself turns `logs_losses` off.
    """

    def __init__(
        self,
        broker: Broker,
        client_id: str,
        inbox: Inbox,
        filters: Sequence[str],
        optional: Sequence[str] = (),
        will: tuple[str, bytes] | None = None,
        *,
        logs_losses: bool = True,
    ) -> None:
        self._logs_losses = logs_losses
        self._has_dotted_will = will is not None and "." in will[0]
        self._broker, self._inbox, self._filters = broker, inbox, filters
        self._max_idle_s = broker.keepalive_s / 10  # the longest that the socket may go without being polled
        self._warn, self._rng = RateLimitedLog(log).warn, random.Random()
        # While there is a socket, this lock guards the client and the inbox. While there is none, only the background
        # thread touches the client.
        self._lock = threading.RLock()
        self._socket: Any = None
        # `wake` writes a byte to this pair of sockets, which ends a wait for the network.
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._background_due = threading.Event()  # set to wake the background thread
        self.is_online = self._is_reconnecting = self._is_closed = self._waits_for_room = False
        self.stopped_s = math.inf  # when `stop` was first called
        self.hold_back_s = 0.0  # added to the wait before each attempt to reconnect; the caller may change it
        self.watched: dict[int, int] = {}  # the caller's own descriptors, with the poll events that count as a `wake`
        self._opening_thread: int | None = None  # the thread that is inside `open`, if any
        self._refusal: FedwattError | None = None  # the error, if the broker has turned this client away
        # These are the attempts to reconnect since it was last online, all messages read, and the last poll's time.
        self._failures, self._messages_read, self._polled_s = 0, 0, 0.0
        self._reads_from_s = 0.0  # see `pause_reading`
        self._lost_s: deque[float] = deque(maxlen=4)  # when the connection was lost, the last four times
        self._last_sent: mqtt.MQTTMessageInfo | None = None  # the last message that the broker must acknowledge
        self._client = client = new_client(broker, client_id, will)
        self._subscriptions = Subscriptions(client, [*filters, *optional])
        client.connect_timeout = CONNECT_TIMEOUT_S
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message

    def open(self, *, reconnects: bool = True) -> None:
        """Connect. With `reconnects`, also start the background thread that keeps the connection up.

        Raise `BrokerUnreachableError` if no broker answers, and `FedwattError` if TLS fails or the broker refuses this
        client. If `stop` is called before or meanwhile, return without waiting for a connection.
        """
        try:
            self._opening_thread = threading.get_ident()
            self._open()
        except KeyboardInterrupt:  # either a real Ctrl-C, or raised by `stop` to end the attempt
            if not self.is_stopped:
                raise
        finally:
            self._opening_thread = None
        if reconnects and not self.is_stopped:
            self.keep_trying()

    @property
    def is_stopped(self) -> bool:
        return self.stopped_s < math.inf

    def stop(self) -> None:
        """Tell the loop that uses this connection to end: set `is_stopped`, and make `open` or `take` return.

        Safe from any thread and from a signal handler. Messages can still be sent and received until `close`.
        """
        self.stopped_s = min(self.stopped_s, time.monotonic())
        self.wake()
        # A call on the thread that is inside `open` comes from a signal handler. Only an exception gets that thread
        # out of a blocking connect.
        if self._opening_thread == threading.get_ident():
            self._opening_thread = None
            raise KeyboardInterrupt

    def _open(self) -> None:
        """Try to connect again and again, until online, stopped, refused or out of time."""
        deadline_s, self._refusal = time.monotonic() + CONNECT_TIMEOUT_S, None
        while not self.is_online and not self.is_stopped:
            cause = "it does not answer in MQTT" + (_DOT_HINT if self._has_dotted_will else "")
            try:
                self._connect()
                self._poll_until(lambda: self.is_online or self._refusal, ANSWER_TIMEOUT_S)
            except (OSError, UnicodeError) as error:
                # Trying again cannot mend a TLS error, unless the error only says that the connection broke.
                if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError | ssl.SSLSyscallError):
                    is_refusal = tls_errors.refusal_in(str(error), self._broker)
                    kind = CertificateRefusedError if is_refusal else FedwattError
                    raise kind(tls_errors.explain(error, self._broker)) from None
                cause = getattr(error, "strerror", None) or str(error)
            if not self.is_online:
                self._disconnect()
                if self._refusal:
                    raise self._refusal
                # A broker that was started together with us needs a moment.
                if time.monotonic() > deadline_s:
                    raise BrokerUnreachableError(
                        f"cannot reach the broker {self._broker} ({cause}); start it, or check the URL in --broker"
                    )
                time.sleep(0.25)

    def keep_trying(self) -> None:
        """Start the background thread that keeps the connection up. This also works after `open` has failed."""
        self._is_reconnecting = True
        threading.Thread(target=self._maintain, name="mqtt", daemon=True).start()

    def close(self) -> None:
        """Give the last message a second to reach the broker, then disconnect for good."""
        with self._lock:
            self._is_closed, last = True, self._last_sent
            # A non-zero `rc` means that the library could not send the message, so there is nothing to wait for.
            self._poll_until(lambda: last is None or last.rc or last.is_published(), 1)
            self._disconnect()
        self._background_due.set()
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def fileno(self) -> int:
        """Return the current socket's descriptor, or -1 while offline, for a caller that waits on many sockets."""
        return int(self._socket.fileno()) if self._socket else -1

    def publish(self, topic: str, payload: bytes, qos: int) -> None:
        """Publish a message. While the connection is offline, the message is dropped."""
        with self._lock:
            if self.is_online:
                sent = self._client.publish(topic, payload, qos)
                self._last_sent = sent if qos else self._last_sent
                self._check_for_loss()

    def subscribe(self, filters: Sequence[str]) -> None:
        """Add optional subscriptions, for later connections too. `take` returns once the broker has answered."""
        with self._lock:
            self._subscriptions.add(filters, is_connected=bool(self._socket) and self._client.is_connected())
            self._check_for_loss()

    def unsubscribe(self, filters: Sequence[str]) -> None:
        """Drop subscriptions that `subscribe` has added."""
        with self._lock:
            self._subscriptions.remove(filters, is_connected=bool(self._socket) and self._client.is_connected())
            self._check_for_loss()

    def has_room(self) -> bool:
        """Return whether the connection is online and has written everything that was published to its socket.

        A sender of many chunks asks before each, so that they do not pile up in memory. After an answer of False,
        `take` returns as soon as there is room again.
        """
        self._waits_for_room = not self.is_online or self._client.want_write()
        return not self._waits_for_room

    def wake(self) -> None:
        """Make the current `take` return. Safe from any thread and from a signal handler."""
        with suppress(OSError):
            self._wakeup_writer.send(b"!")

    def pause_reading(self, duration_s: float) -> None:
        """Leave new messages in the socket for a moment, as handling several at once takes far less CPU time.

        `wake` still ends a `take`, and messages are still sent.
        """
        self._reads_from_s = time.monotonic() + duration_s

    def take(self, timeout_s: float) -> list[RawMessage | Connected]:
        """Return the messages that have arrived, with a `Connected` for each time that the connection came up.

        If there are none, first wait until one arrives, `wake` is called or the timeout ends. The result may be empty.
        """
        deadline_s = time.monotonic() + timeout_s
        with self._lock:
            while True:
                is_woken = self._poll(0 if self._inbox else deadline_s - time.monotonic())
                has_room_again = self._waits_for_room and self.has_room()
                if is_woken or has_room_again or self._inbox or time.monotonic() >= deadline_s:
                    return self._inbox.take()

    def _poll(self, timeout_s: float, is_wakeable: bool = True) -> bool:
        """Wait for the socket, then read and write what it allows. Return whether `wake` was called.

        Unless `is_wakeable`, a call of `wake` is ignored here, and left for the next `take` to notice.
        """
        stream, poller = self._socket, select.poll()
        wakers = {self._wakeup_reader.fileno(): select.POLLIN, **self.watched} if is_wakeable else {}
        for descriptor, events in wakers.items():
            poller.register(descriptor, events)
        pause_s = self._reads_from_s - time.monotonic()
        if is_wakeable and pause_s > 0 and not self._client.want_write():
            stream, timeout_s = None, min(timeout_s, pause_s)
        if stream:
            poller.register(stream, select.POLLIN | (select.POLLOUT if self._client.want_write() else 0))
            # TLS may hold bytes that it has already taken from the socket. `poll` cannot see those, so do not wait.
            has_buffered_bytes = hasattr(stream, "pending") and stream.pending()
            timeout_s = 0 if has_buffered_bytes else min(timeout_s, self._max_idle_s)
        # Wait from 0 to 1 hour, given in milliseconds. The result's keys are the descriptors that are ready.
        ready = dict(poller.poll(1000 * min(max(timeout_s, 0), 3600)))
        if stream:
            for _ in range(MAX_READ_AT_ONCE):
                read_before = self._messages_read
                if self._client.loop_read() or read_before == self._messages_read:  # an error, or no new message
                    break
            if self._client.want_write():
                self._client.loop_write()
            self._client.loop_misc()  # sends the keepalive's pings
            self._check_for_loss()
        self._polled_s = time.monotonic()
        if self._wakeup_reader.fileno() in ready:
            self._wakeup_reader.recv(4096)
        return not wakers.keys().isdisjoint(ready)

    def _poll_until(self, is_done: Callable[[], object], timeout_s: float) -> None:
        deadline_s = time.monotonic() + timeout_s
        while self._socket and not is_done() and time.monotonic() < deadline_s:
            self._poll(deadline_s - time.monotonic(), is_wakeable=False)

    def _connect(self) -> None:
        self._client.on_log = self._on_log
        self._client.connect(self._broker.host, self._broker.port, self._broker.keepalive_s)
        self._socket = self._client.socket()

    def _disconnect(self) -> None:
        if stream := self._socket:
            self.is_online, self._socket = False, None
            self._client.disconnect()
            stream.close()

    def _check_for_loss(self) -> None:
        """If the MQTT library has lost its socket, go offline and tell the background thread to reconnect."""
        if self._socket is None or self._client.socket():
            return
        if self.is_online and not self._is_closed and self._logs_losses:
            self._lost_s.append(time.monotonic())
            # Four losses in 30 s suggest two clients with one id: a broker drops each when the other connects.
            if len(self._lost_s) == self._lost_s.maxlen and self._lost_s[-1] - self._lost_s[0] < 30:
                hint = "is this --id also in use on another device, or this identity?"
                self._warn("flapping", f"the broker keeps hanging up; {hint}")
            else:
                log.warning("lost the broker %s; reconnecting", self._broker)
        self.is_online, self._socket = False, None
        self._background_due.set()

    def _maintain(self) -> None:
        """Run the background thread: reconnect when offline, and poll the socket when the caller has not."""
        while not self._is_closed:
            self._background_due.clear()
            if self._socket is None:
                self._reconnect()
            elif time.monotonic() - self._polled_s >= self._max_idle_s and self._lock.acquire(blocking=False):
                try:
                    # Read until nothing is left: the broker's answer to a ping may be queued behind many messages.
                    read_before = -1
                    while read_before != self._messages_read and self._inbox.has_room:
                        read_before = self._messages_read
                        self._poll(0, is_wakeable=False)
                    self._poll(0, is_wakeable=False)
                finally:
                    self._lock.release()
            else:
                self._background_due.wait(self._max_idle_s)
        with self._lock:
            self._disconnect()

    def _reconnect(self) -> None:
        """Wait for the backoff, then make one attempt to connect."""
        time.sleep(reconnect_delay_s(self._failures, self._rng) + self.hold_back_s)
        self._failures += 1
        try:
            if not self._is_closed:
                self._connect()
                self.wake()
        except (OSError, UnicodeError) as error:
            # The lost connection is already in the log. Add to that only if either side rejects a certificate.
            if isinstance(error, ssl.SSLCertVerificationError):
                self._warn("tls", tls_errors.explain(error, self._broker))
            elif refusal := tls_errors.refusal_in(str(error), self._broker):
                self._note_refusal(CertificateRefusedError(refusal))

    def _refused(self, what: str) -> None:
        fix = "check the user name and password in the URL, and its rules"
        self._note_refusal(FedwattError(f"the broker {self._broker} refused {what}; {fix}"))

    def _note_refusal(self, error: FedwattError) -> None:
        """Keep the broker's refusal for `open` to raise. After `open` nobody would see that, so log it too."""
        self._refusal = error
        if self._is_reconnecting:
            self._warn("refusal", str(error))

    def _on_log(self, _client: mqtt.Client, _userdata: None, _level: int, text: str) -> None:
        """Look for a rejected certificate. TLS 1.3 rejects one after the handshake, and the library only logs that."""
        if refusal := tls_errors.refusal_in(text, self._broker):
            self._note_refusal(CertificateRefusedError(refusal))

    def _on_connect(self, client: mqtt.Client, _userdata: None, _flags: Any, reason: Any, _: Any) -> None:
        client.on_log = None  # the broker has answered, so it accepted the certificate
        if reason.is_failure:
            self._refused(f"the connection ({reason})")
        else:
            self._subscriptions.request_all()

    def _on_subscribe(self, client: mqtt.Client, _userdata: None, message_id: int, reasons: Any, _: Any) -> None:
        answers = self._subscriptions.note_answer(message_id, reasons)
        if answers.keys() & self._subscriptions.added.keys():
            self.wake()
        if not all(answers.get(each, True) for each in self._filters):
            self._refused("a subscription")
            client.disconnect()  # it will try again, as the operator may fix the access rules
        elif self._subscriptions.are_answered and not self.is_online and client.is_connected():
            self.is_online, self._failures = True, 0
            self._inbox.put_connected()

    def _on_message(self, _client: mqtt.Client, _userdata: None, message: mqtt.MQTTMessage) -> None:
        self._messages_read += 1
        if not message.retain:  # fedwatt retains no message, so a retained one is foreign or stale
            self._inbox.put(message.topic, bytes(message.payload))
