"""A device that a test moves by hand. It follows docs/protocol.md and uses none of fedwatt's code."""

import hashlib
import json
import queue
import struct

import paho.mqtt.client as mqtt

CHUNK = 122_880
DEVICE = {
    "model": "Puppet [bold]",
    "country": "FR",
    "threads": 2,
    "power": {
        "cpu_w": [0.1, 1.1, 2.1],
        "rx_w": 0.5,
        "tx_w": 1,
        "cpu_basis": "profile",
        "radio_basis": "imputed",
    },
}


class Puppet:
    def __init__(self, url, name, device=DEVICE, **more):
        self.name, self.run, self.device, self.more = name, None, device, more
        self._inbox = queue.Queue()
        self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, name)
        self._client.on_message = lambda _c, _u, message: self._on_message(message)
        self._client.connect("127.0.0.1", int(url.rpartition(":")[2]))
        self._client.subscribe([(f"fedwatt/1/default/down/{to}/+", 1) for to in (name, "_all")])
        self._client.loop_start()
        self.hello()

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()

    def send(self, kind, body, name=None):
        payload = body if isinstance(body, bytes) else json.dumps(body)
        self._client.publish(f"fedwatt/1/default/up/{name or self.name}/{kind}", payload, qos=1)

    def hello(self):
        self.send("hello", {"device": self.device, "run": self.run, **self.more})

    def expect(self, *kinds):
        while True:
            kind, body = self._inbox.get(timeout=60)
            if kind in kinds:
                return body

    def download(self, blob):
        data = b""
        for index in range(-(-blob["size_bytes"] // CHUNK)):
            self.send("want", {"sha256": blob["sha256"], "chunks": [index]})
            payload = self.expect("chunk")
            assert payload[:40] == self._header(blob["sha256"], index, payload[40:])
            data += payload[40:]
        assert hashlib.sha256(data).hexdigest() == blob["sha256"]
        return data

    def upload(self, assign, delta, examples=10, copies=1, sha256=None, lose=()):
        """Offer a delta, answer requests for it, and return the release."""
        blob = {"sha256": sha256 or hashlib.sha256(delta).hexdigest(), "size_bytes": len(delta)}
        lose = set(lose)
        for _ in range(copies):
            self.send("offer", {"session": assign["session"], "delta": blob, "examples": examples, "steps": 1})
        while "chunks" in (answer := self.expect("want", "release")) or answer["session"] != assign["session"]:
            wanted = set(answer.get("chunks", ()))
            for index in [*(wanted - lose)] * copies:
                data = delta[index * CHUNK : (index + 1) * CHUNK]
                self.send("chunk", self._header(blob["sha256"], index, data) + data)
            lose -= wanted
        return answer

    def log(self, assign, outcome="completed", **usage):
        ids = {"run": assign["run"], "session": assign["session"]}
        self.send("log", ids | {"device": self.device, "usage": usage, "outcome": outcome})

    @staticmethod
    def _header(sha256, index, data):
        words = (int.from_bytes(data[at : at + 4], "little") for at in range(0, len(data), 4))
        return bytes.fromhex(sha256) + struct.pack("<II", index, sum(words) % 2**32)

    def _on_message(self, message):
        kind = message.topic.rpartition("/")[2]
        body = message.payload if kind == "chunk" else json.loads(message.payload)
        if kind == "call":
            self.run = body["run"]
            self.hello()
        self._inbox.put((kind, body))
