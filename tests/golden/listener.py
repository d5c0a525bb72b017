"""Records all traffic on a broker, and turns it into a transcript that is the same in every run.

A transcript is JSON, so a client in any language can be held to it. `up` has the messages of the device in the order
sent, and `down` those of the coordinator. Each has its `topic`, `qos`, `retain` and `body`. The body of a chunk is
its header's fields and the size of its data. Only what must vary is changed:

- Names of runs, sessions, instances, censuses and final models become `<run-1>`, `<session-1>` and so on.
- Hashes of deltas and trained weights become `<blob-1>` and so on, as they depend on the CPU. `blobs` has the real
  ones. The checksums of their chunks become `<checksum>`.
- Measured times become `<seconds>`, and the machine's memory `<bytes>`. `lease_s` is rounded to whole minutes.
- Repeats are dropped, as timers cause them. A `hello` is one if it differs only in `run`, `session` or `final`.
- A `call` to one device is dropped, as only a client without the capability `tasks` needs it.
- A `probe` is dropped, and the `serial` of `noted` becomes `<serial>`, as both depend on timers.
- A `receipt` moves up to follow its session's `release`, because it races with the next `assign`.
- `capabilities`, `serial`, `version` and `finals` are dropped from `hello`. They are optional.

Like the puppet, this follows docs/protocol.md and uses none of fedwatt's code.
"""

import hashlib
import json
import struct
import threading

import paho.mqtt.client as mqtt
from paho.mqtt.subscribeoptions import SubscribeOptions

CHUNK_HEADER = struct.Struct("<32sII")
# The fields that hold a made-up name, and what they name.
NAME_FIELDS = {"run": "run", "session": "session", "residual_of": "session", "instance": "instance", "final": "model"}
NAME_FIELDS |= {"census": "census", "name": "census"}


def kind_of(message):
    return message["topic"].rpartition("/")[2]


class Listener:
    """Subscribes to every topic. It speaks MQTT 5, in which a broker passes on the sender's retain flag."""

    def __init__(self, port):
        self._heard, subscribed = [], threading.Event()
        self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "listener", protocol=mqtt.MQTTv5)
        self._client.on_message = lambda _client, _userdata, message: self._heard.append(message)
        self._client.on_subscribe = lambda *_: subscribed.set()
        self._client.connect("127.0.0.1", port)
        self._client.subscribe("#", options=SubscribeOptions(qos=2, retainAsPublished=True))
        self._client.loop_start()
        assert subscribed.wait(60)

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()

    def count(self, kind):
        return sum(message.topic.endswith(f"/{kind}") for message in self._heard)

    def messages_through(self, kind):
        """Return the messages up to and including the first of `kind`, with their payloads parsed."""
        messages = []
        for heard in list(self._heard):
            body = _parse_chunk(heard.payload) if heard.topic.endswith("/chunk") else json.loads(heard.payload)
            messages.append({"topic": heard.topic, "qos": heard.qos, "retain": bool(heard.retain), "body": body})
            if kind_of(messages[-1]) == kind:
                return messages
        raise AssertionError(f"no {kind} was sent")


def _parse_chunk(payload):
    """Check a chunk's checksum and hash, and return its fields. Every blob of these runs fits in one chunk."""
    digest, index, checksum = CHUNK_HEADER.unpack_from(payload)
    data = payload[CHUNK_HEADER.size :]
    assert checksum == sum(int.from_bytes(data[at : at + 4], "little") for at in range(0, len(data), 4)) % 2**32
    assert digest == hashlib.sha256(data).digest()
    return {"sha256": digest.hex(), "index": index, "checksum": checksum, "size_bytes": len(data)}


def transcript_of(messages):
    """Return the transcript, and whether a chunk was sent twice, which may add to the bytes in a session's log."""
    placeholders = _Placeholders()
    messages = [message for message in messages if kind_of(message) != "call" or "/_all/" in message["topic"]]
    normalised = [placeholders.normalise(message) for message in messages if kind_of(message) != "probe"]
    up = [message for message in normalised if "/up/" in message["topic"]]
    down = [message for message in normalised if "/up/" not in message["topic"]]
    up, down = _without_repeats(up, session_boundary="log"), _without_repeats(down, session_boundary="assign")
    transcript = {"up": up, "down": _with_receipts_after_releases(down), "blobs": placeholders.blobs}
    return transcript, _count_chunks(up + down) < _count_chunks(messages)


def _count_chunks(messages):
    return sum(kind_of(message) == "chunk" for message in messages)


class _Placeholders:
    """Replaces the values that vary. A value gets the same placeholder each time, so references can be checked."""

    def __init__(self):
        self._known = {what: {} for what in (*NAME_FIELDS.values(), "blob")}

    @property
    def blobs(self):
        return {placeholder: sha256 for sha256, placeholder in self._known["blob"].items()}

    def normalise(self, message):
        kind, body = kind_of(message), dict(message["body"])
        if kind == "hello":
            for key in "capabilities", "serial", "version", "finals":
                body.pop(key, None)
        elif kind == "offer" and body["delta"]["size_bytes"]:
            self._placeholder("blob", body["delta"]["sha256"])
        elif kind == "assign" and body["version"]:
            self._placeholder("blob", body["weights"]["sha256"])
        elif kind == "chunk" and body["sha256"] in self._known["blob"]:
            body["checksum"] = "<checksum>"
        return message | {"body": self._replace("", body)}

    def _placeholder(self, what, value):
        known = self._known[what]
        return known.setdefault(value, f"<{what}-{len(known) + 1}>")

    def _replace(self, key, value):
        if isinstance(value, dict):
            return {inner: self._replace(inner, item) for inner, item in value.items()}
        if key in NAME_FIELDS and isinstance(value, str):
            return self._placeholder(NAME_FIELDS[key], value)
        if key == "sha256":
            return self._known["blob"].get(value, value)
        if key == "serial":
            return "<serial>"
        if key == "lease_s":
            return 60 * round(value / 60)
        if key.endswith("_s") and isinstance(value, float):
            return "<seconds>"
        if key == "memory_bytes" and isinstance(value, int):
            return "<bytes>"
        return value


def _without_repeats(messages, session_boundary):
    """Keep the first of equal messages. A transfer repeats only within a session, so fetching a file again shows."""
    kept, seen, seen_in_session = [], [], []
    for message in messages:
        kind, compared = kind_of(message), message
        if kind == "hello":
            compared = message | {"body": message["body"] | {"run": None, "session": None, "final": None}}
        earlier = seen_in_session if kind in ("want", "chunk") else seen
        if compared not in earlier:
            earlier.append(compared)
            kept.append(message)
            if kind == session_boundary:
                seen_in_session.clear()
    return kept


def _with_receipts_after_releases(messages):
    ordered, released_at = [], {}
    for message in messages:
        kind, session = kind_of(message), message["body"].get("session")
        if kind == "receipt" and session in released_at:
            ordered[released_at[session]].append(message)
            continue
        if kind == "release":
            released_at[session] = len(ordered)
        ordered.append([message])
    return [message for group in ordered for message in group]
